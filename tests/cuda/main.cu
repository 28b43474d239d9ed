// Runs the configuration that its argument names, and prints a verdict.
#include <cuda_runtime.h>

#include <cstdio>
#include <future>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "gemm.h"
#include "runtime.h"

namespace llm_kernels {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
T* to_device(const T* from, size_t count) {
  T* data;
  check(cudaMalloc(&data, count * sizeof(T)));
  check(cudaMemcpy(data, from, count * sizeof(T), cudaMemcpyHostToDevice));
  return data;
}

struct NoScratch final : Context {
  void* scratch(size_t) override { throw std::logic_error("this op takes no scratch memory"); }
};

// Random integers from -4 to 4, which every element type holds and sums exactly. They fill the
// padding of the rows too, so that a read past an edge shows.
struct Operand {
  std::vector<int> values;
  Matrix matrix;

  Operand(Element element, int rows, int columns, std::mt19937& random) {
    constexpr uint16_t kCodes[3][5] = {{0, 0x3C00, 0x4000, 0x4200, 0x4400},
                                       {0, 0x3F80, 0x4000, 0x4040, 0x4080},
                                       {0, 0x38, 0x40, 0x44, 0x48}};
    const int bytes = element == Element::e4m3 ? 1 : 2, stride = (columns / 16 + 2) * 16;
    values.resize((rows + 16) * stride);
    std::vector<uint8_t> codes;
    for (int& value : values) {
      value = int(random() % 9) - 4;
      const int code = kCodes[int(element)][std::abs(value)] | (value < 0) << (8 * bytes - 1);
      for (int i = 0; i < bytes; ++i) codes.push_back(code >> 8 * i);
    }
    matrix = {to_device(codes.data(), codes.size()), stride};
  }

  int at(int row, int column) const { return values[row * matrix.stride + column]; }
};

std::string verdict(int number) {
  const GemmConfig& config = kConfigs[number];
  // Every edge is ragged, and K goes round the three stages more than twice. A tile narrower than
  // a stored box must be the only one.
  const int m = 203, n = config.n < 32 ? config.n : 2 * config.n + 12;
  const int k = (config.element == Element::e4m3 ? 128 : 64) * 8 - 21;
  const int rows = m << (config.rank - 2), stride = n + 4;
  std::mt19937 random(number);
  const Operand a(config.element, rows, k, random);
  const Operand b(config.element, config.b_mn_major ? k : n, config.b_mn_major ? n : k, random);
  constexpr float kUntouched = 0.5;
  const int outputs = (rows + 128) * stride;
  std::vector<float> out(outputs, kUntouched);
  Report report{};
  const GemmArgs args{number,   {to_device(out.data(), outputs), stride},
                      a.matrix, b.matrix,
                      m,        n,
                      k,        to_device(&report, 1)};

  // Once the device is known, an engine may launch from a thread that has made no CUDA call yet.
  NoScratch context;
  device::traits(context);
  check(cudaDeviceSynchronize());
  const auto launch = [&] { return launch_tuned(args, context); };
  const bool accepted = std::async(std::launch::async, launch).get();
  check(cudaDeviceSynchronize());
  check(cudaMemcpy(out.data(), args.out.data, outputs * sizeof(float), cudaMemcpyDeviceToHost));
  check(cudaMemcpy(&report, args.report, sizeof(Report), cudaMemcpyDeviceToHost));
  if (report.misaligned) return "shared memory is not aligned to 1,024";
  if (report.timeouts) return std::to_string(report.timeouts) + " waits timed out";

  int wrong = 0;
  for (int i = 0; i < outputs; ++i) {
    const int row = i / stride, column = i % stride;
    float wanted = kUntouched;
    if (accepted && row < rows && column < n) {
      wanted = 0;
      for (int j = 0; j < k; ++j) {
        wanted += a.at(row, j) * (config.b_mn_major ? b.at(j, column) : b.at(column, j));
      }
    }
    if (out[i] != wanted && wrong++ < 8) {
      std::printf("out[%d][%d] is %g, not %g\n", row, column, out[i], wanted);
    }
  }
  if (wrong) return std::to_string(wrong) + " wrong, of " + std::to_string(rows * n);
  return accepted ? "right on sm" + std::to_string(report.arch) : "declined";
}

}  // namespace
}  // namespace llm_kernels

int main(int count, char** arguments) {
  using llm_kernels::kConfigs;
  for (int i = 0; count == 2 && i < int(std::size(kConfigs)); ++i) {
    if (arguments[1] != std::string(kConfigs[i].name)) continue;
    try {
      std::puts(llm_kernels::verdict(i).c_str());
      return 0;
    } catch (const std::exception& error) {
      std::puts(error.what());
      return 1;
    }
  }
  std::puts("give the name of one configuration in gemm.h");
  return 2;
}
