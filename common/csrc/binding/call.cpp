#include "binding/call.h"

#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#include "backend.h"

#define LLM_KERNELS_QUOTE(text) #text
#define LLM_KERNELS_STRING(macro) LLM_KERNELS_QUOTE(macro)

namespace llm_kernels::binding {

void register_kernel(const char* prefix, const char* name,
                     void (*kernel)(uint64_t*, uint64_t, uint64_t)) {
  // Never freed: the registrations last as long as the process. Nothing can be thrown while a
  // library loads, and torch logs a failure itself.
  static const TorchLibraryHandle library = [] {
    TorchLibraryHandle handle = nullptr;
    aoti_torch_library_init_impl("llm_kernels", LLM_KERNELS_STRING(LLM_KERNELS_DISPATCH_KEY),
                                 __FILE__, __LINE__, &handle);
    return handle;
  }();
  // The version names the stack layout that Call reads, whichever torch's headers built it.
  if (library)
    torch_library_impl(library, join({prefix, name}).c_str(), kernel, TORCH_TARGET_VERSION);
}

namespace {

const char* const kPdlSetting = std::getenv("LLM_KERNELS_PDL");
const bool kProcessAllowsEarlyLaunch = !kPdlSetting || *kPdlSetting != '0';
thread_local bool thread_allows_early_launch = true;

const char* const kInvariantSetting = std::getenv("LLM_KERNELS_BATCH_INVARIANT");
const bool kBatchInvariant = kInvariantSetting && *kInvariantSetting == '1';

const char* const kTunedSetting = std::getenv("LLM_KERNELS_TUNED");
const bool kAllowsTuned = !kTunedSetting || *kTunedSetting != '0';

const bool kRegistered = [] {
  register_kernel("", "allow_early_launch", [](uint64_t* stack, uint64_t, uint64_t) {
    Call call(stack, "allow_early_launch");
    call.input("like");
    thread_allows_early_launch = call.flag();
  });
  return true;
}();

}  // namespace

Call::~Call() {
  for (size_t i = 0; i < scratch_count_; ++i) aoti_torch_delete_tensor_object(scratch_[i]);
  for (const AtenTensorHandle buffer : more_scratch_) aoti_torch_delete_tensor_object(buffer);
  if (guard_) aoti_torch_delete_device_guard(guard_);
  for (Tensor* tensor = first_; tensor; tensor = tensor->next_) tensor->release();
}

// An optional is null, or an owning pointer to its value.
uint64_t Call::unwrap() {
  const std::unique_ptr<StableIValue> value(reinterpret_cast<StableIValue*>(*stack_++));
  return value ? *value : 0;
}

Tensor* Call::allocate(size_t count) {
  if (count > kPooledTensors - tensor_count_) {
    return more_tensors_.emplace_back(std::make_unique<Tensor[]>(count)).get();
  }
  tensor_count_ += count;
  return tensors_ + tensor_count_ - count;
}

void Call::adopt(Tensor& tensor, const char* name, uint64_t handle, bool required, bool written) {
  tensor.op_ = op;
  tensor.name_ = name;
  tensor.list_index_ = -1;
  tensor.required_ = required;
  tensor.written_ = written;
  tensor.next_ = nullptr;
  tensor.may_be_ = tensor.may_begin_ = nullptr;
  tensor.read(reinterpret_cast<AtenTensorHandle>(handle));
  *last_link_ = &tensor;
  last_link_ = &tensor.next_;
}

Tensor& Call::take(const char* name, uint64_t handle, bool required, bool written) {
  Tensor& tensor = *allocate(1);
  adopt(tensor, name, handle, required, written);
  return tensor;
}

TensorList Call::inputs(const char* name) {
  const auto list = reinterpret_cast<StableListHandle>(*stack_++);
  size_t count = 0;
  torch_list_size(list, &count);
  Tensor* items = allocate(count);
  for (size_t i = 0; i < count; ++i) {
    StableIValue handle = 0;
    torch_list_get_item(list, i, &handle);
    adopt(items[i], name, handle, true, false);
    items[i].list_index_ = static_cast<int64_t>(i);
  }
  torch_delete_list(list);
  return {items, static_cast<int64_t>(count)};
}

void Call::check_devices() {
  const Tensor* first_input = nullptr;
  for (const Tensor* tensor = first_; tensor; tensor = tensor->next_) {
    if (!*tensor) {
      if (tensor->required_) tensor->refuse({"be a tensor"}, {"None"});
      continue;
    }
    if (!tensor->strided_) tensor->refuse({"have a strided layout"}, {"a tensor without one"});
    if (!first_input && !tensor->written_) first_input = tensor;
  }
  if (!first_input) first_input = first_;
  device_type_ = first_input->device_type_;
  device = first_input->device_index_;
  for (const Tensor* tensor = first_; tensor; tensor = tensor->next_) {
    if (*tensor && (tensor->device_type_ != device_type_ || tensor->device_index_ != device)) {
      tensor->refuse(
          {"be on the device of ", first_input->name(), " (", first_input->device_name(), ")"},
          {tensor->device_name()});
    }
  }
}

void Call::check_overlaps() {
  for (Tensor* tensor = first_; tensor; tensor = tensor->next_) {
    tensor->touched_ = tensor->read_footprint();
  }
  for (const Tensor* output = first_; output; output = output->next_) {
    if (!output->written_ || !output->touched_) continue;
    if (may_overlap_itself(output->footprint_)) {
      output->refuse({"not overlap itself"},
                     {"shape ", output->shape(), " with strides ", output->strides()});
    }
    for (const Tensor* other = first_; other; other = other->next_) {
      if (other == output || !other->touched_) continue;
      if (other == output->may_be_ && output->footprint_ == other->footprint_) continue;
      if (may_overlap(output->footprint_, other->footprint_) && !output->begins(*other) &&
          !other->begins(*output)) {
        output->refuse({"not overlap ", other->name()}, {"tensors that may share memory"});
      }
    }
  }
}

bool Call::writes() const {
  const Tensor* tensor = first_;
  while (tensor && (!tensor->written_ || tensor->empty())) tensor = tensor->next_;
  return tensor;
}

void Call::enter_device() {
  static const int32_t cpu = aoti_torch_device_type_cpu();
  if (device_type_ != cpu && !guard_) {
    // A guard is a heap object, and the device is nearly always current already.
    int32_t current = -1;
    aoti_torch_get_current_device_index(&current);
    if (current != device &&
        aoti_torch_create_device_guard(device, &guard_) != AOTI_TORCH_SUCCESS) {
      throw std::runtime_error(join({op, ": torch could not select device ", int64_t{device}}));
    }
  }
  stream = backend::current_stream(device);
  early_launch = kProcessAllowsEarlyLaunch && thread_allows_early_launch;
  batch_invariant = kBatchInvariant;
  allows_tuned = kAllowsTuned;
}

void* Call::scratch(size_t bytes) {
  const int64_t size = std::max<int64_t>(bytes, 1), stride = 1;
  const bool pooled = scratch_count_ < kPooledScratch;
  if (!pooled) more_scratch_.reserve(more_scratch_.size() + 1);
  AtenTensorHandle buffer = nullptr;
  if (aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(), device_type_, device,
                               &buffer) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error(join({op, ": out of memory for ", size, " bytes of scratch"}));
  }
  if (pooled) {
    scratch_[scratch_count_++] = buffer;
  } else {
    more_scratch_.push_back(buffer);
  }
  void* data = nullptr;
  aoti_torch_get_data_ptr(buffer, &data);
  return data;
}

}  // namespace llm_kernels::binding
