// One call of an op, from the dispatcher's stack to launch().
//
// Every op's function reads alike:
//   1. take all the arguments, in the order of the schema in kernels_common;
//   2. check_devices(), the op's own checks in the order of the Python ones, check_overlaps();
//   3. return if there is nothing to write;
//   4. run(args).
#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "binding/tensor.h"
#include "launch/types.h"

struct DeviceGuardOpaque;

namespace llm_kernels::binding {

struct TensorList {
  const Tensor& operator[](int64_t i) const { return items[i]; }

  const Tensor* items;
  int64_t count;
};

class Call final : public Context {
 public:
  Call(const uint64_t* stack, const char* op) : op(op), stack_(stack) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  const char* const op;  // the public function, which errors name

  // Each takes the next argument. None refuses one, since the call owns the handles on the stack
  // and must come to hold them all.
  const Tensor& input(const char* name) { return take(name, *stack_++, true, false); }
  Tensor& output(const char* name) { return take(name, *stack_++, true, true); }
  const Tensor& optional_input(const char* name) { return take(name, unwrap(), false, false); }
  const Tensor& optional_output(const char* name) { return take(name, unwrap(), false, true); }
  TensorList inputs(const char* name);
  int64_t integer() { return scalar<int64_t>(); }
  double number() { return scalar<double>(); }
  bool flag() { return scalar<bool>(); }

  // Stands for an optional tensor that this op's schema does not have.
  const Tensor& absent() { return take("", 0, false, false); }

  // Every tensor is there, and on the device of the first input, or else of the first output.
  void check_devices();

  // No output overlaps itself or another argument.
  void check_overlaps();

  void expect_range(const char* name, int64_t value, int64_t low, int64_t high) const {
    if (value < low || value > high) refuse(op, name, {"be from ", low, " to ", high}, {value});
  }

  // A number is finite in fp32, and at least `least`.
  void expect_finite(const char* name, double value, double least = -FLT_MAX) const {
    if (!(value >= least && value <= FLT_MAX)) refuse_number(name, value, least);
  }

  template <class Args>
  void run(const Args& args) {
    enter_device();
    launch(args, *this);
  }

  void* scratch(size_t bytes) override;

 private:
  // Enough for add_lora on q, k and v. Longer lists go to the heap.
  static constexpr size_t kPooledTensors = 12;
  static constexpr size_t kPooledScratch = 4;

  template <class T>
  T scalar() {
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    T value;
    std::memcpy(&value, stack_++, sizeof value);
    return value;
  }
  [[noreturn, gnu::cold]] void refuse_number(const char* name, double value, double least) const;
  uint64_t unwrap();
  Tensor* allocate(size_t count);
  Tensor& take(const char* name, uint64_t handle, bool required, bool written);
  void adopt(Tensor& tensor, const char* name, uint64_t handle, bool required, bool written);
  void enter_device();

  const uint64_t* stack_;
  int32_t device_type_ = 0;
  DeviceGuardOpaque* guard_ = nullptr;

  Tensor* first_ = nullptr;
  Tensor** last_link_ = &first_;
  size_t tensor_count_ = 0;
  Tensor tensors_[kPooledTensors];
  std::vector<std::unique_ptr<Tensor[]>> more_tensors_;

  size_t scratch_count_ = 0;
  AtenTensorOpaque* scratch_[kPooledScratch];
  std::vector<AtenTensorOpaque*> more_scratch_;
};

using Kernel = void (*)(uint64_t* stack, uint64_t arguments, uint64_t results);

void register_kernel(const char* name, Kernel kernel);

// A static one of these implements the op `name` on the backend's dispatch key.
template <void (*function)(Call&)>
struct Implementation {
  explicit Implementation(const char* name, const char* public_name = nullptr) {
    static const char* const op = public_name ? public_name : name;
    register_kernel(name, [](uint64_t* stack, uint64_t, uint64_t) {
      Call call(stack, op);
      function(call);
    });
  }
};

}  // namespace llm_kernels::binding
