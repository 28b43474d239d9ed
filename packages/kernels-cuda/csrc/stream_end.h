// Whether a kernel gains by starting while the one before it still runs.
#pragma once

#include <cuda_runtime.h>

// Before CUDA 13, the forms that tell of edges have a suffix. They came with 12.3.
#if CUDART_VERSION < 13000
#undef cudaStreamGetCaptureInfo
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaGraphNodeGetDependencies cudaGraphNodeGetDependencies_v2
#endif

namespace llm_kernels::device {

// In a graph, an early launch between two plain kernels costs 0.1 to 0.6 us on an H200, and one in
// a run of early launches saves 0.7 to 1.2. A capture shows which of the two it would be.
class StreamEnd {
 public:
  explicit StreamEnd(cudaStream_t stream) : stream_(stream), last_(last_of(stream)) {}

  bool favours_early_launch() const {
    if (!last_.captured) return true;
    if (last_.node == nullptr) return false;
    if (last_.capture == own_.capture && last_.node == own_.node) return true;
    cudaGraphNode_t earlier;
    cudaGraphEdgeData edge;
    size_t count = 1;
    return succeeded(cudaGraphNodeGetDependencies(last_.node, &earlier, &edge, &count)) &&
           count > 0 && edge.type == cudaGraphDependencyTypeProgrammatic;
  }

  // Follows each launch.
  void note_own_kernel() const {
    if (last_.captured) own_ = last_of(stream_);
  }

 private:
  struct Last {
    bool captured;
    unsigned long long capture;
    cudaGraphNode_t node;  // null unless the next node would follow exactly one
  };

  // A broken stream is for the launch to report.
  static bool succeeded(cudaError_t status) {
    if (status != cudaSuccess) cudaGetLastError();
    return status == cudaSuccess;
  }

  static Last last_of(cudaStream_t stream) {
    cudaStreamCaptureStatus status;
    unsigned long long capture;
    const cudaGraphNode_t* nodes;
    const cudaGraphEdgeData* edges;
    size_t count;
    if (!succeeded(
            cudaStreamGetCaptureInfo(stream, &status, &capture, nullptr, &nodes, &edges, &count))) {
      return {true, 0, nullptr};  // a driver before 545 lacks this call, and such edges in a graph
    }
    if (status != cudaStreamCaptureStatusActive) return {};
    return {true, capture, count == 1 ? nodes[0] : nullptr};
  }

  static inline thread_local Last own_;
  cudaStream_t stream_;
  Last last_;
};

}  // namespace llm_kernels::device
