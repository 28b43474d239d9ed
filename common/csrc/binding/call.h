// One call of an op, from the dispatcher's stack to launch(). cmake/generate_binding.py derives a
// struct from this for each op, with its arguments and sizes as members.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "binding/tensor.h"
#include "launch/types.h"

struct DeviceGuardOpaque;

namespace llm_kernels::binding {

class Call : public Context {
 public:
  Call(const uint64_t* stack, const char* op) : op(op), stack_(stack) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  const char* const op;      // the public function, which errors name
  bool allows_tuned = true;  // as enter_device() found

  // Each takes the next argument. None refuses one, since the call owns the handles on the stack
  // and must come to hold them all.
  const Tensor& input(const char* name) { return take(name, *stack_++, true, false); }
  Tensor& output(const char* name) { return take(name, *stack_++, true, true); }
  const Tensor& optional_input(const char* name) { return take(name, unwrap(), false, false); }
  Tensor& optional_output(const char* name) { return take(name, unwrap(), false, true); }
  TensorList inputs(const char* name);
  int64_t integer() { return scalar<int64_t>(); }
  double number() { return scalar<double>(); }
  bool flag() { return scalar<bool>(); }

  // Every tensor is there, and on the device of the first input, or else of the first output.
  void check_devices();

  // No output overlaps itself or another argument.
  void check_overlaps();

  // Whether any output has an element.
  bool writes() const;

  // Makes the tensors' device current, and finds its stream.
  void enter_device();

  void* scratch(size_t bytes) override;

  int32_t device_type() const { return device_type_; }

 private:
  // Enough for int4 experts, and for add_lora on q, k and v. Longer lists go to the heap.
  static constexpr size_t kPooledTensors = 22;
  static constexpr size_t kPooledScratch = 4;

  template <class T>
  T scalar() {
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    T value;
    std::memcpy(&value, stack_++, sizeof value);
    return value;
  }
  uint64_t unwrap();
  Tensor* allocate(size_t count);
  Tensor& take(const char* name, uint64_t handle, bool required, bool written);
  void adopt(Tensor& tensor, const char* name, uint64_t handle, bool required, bool written);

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

// Implements an op on the backend's dispatch key.
void register_kernel(const char* prefix, const char* name,
                     void (*kernel)(uint64_t* stack, uint64_t arguments, uint64_t results));

}  // namespace llm_kernels::binding
