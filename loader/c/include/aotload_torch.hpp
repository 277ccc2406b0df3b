// For programs that hold at::Tensor. aotload::AOTIModelPackageLoader takes the place of
// torch::inductor::AOTIModelPackageLoader. This header is compiled with your program, so
// libaotload does not depend on your libtorch's version or C++ ABI.
#ifndef AOTLOAD_TORCH_HPP
#define AOTLOAD_TORCH_HPP

#include <ATen/Context.h>
#include <ATen/Tensor.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <unordered_map>

#include "aotload.hpp"

namespace aotload {

// Neither of these two copies the elements, and each result keeps them alive.
inline Tensor from_torch(const at::Tensor &given) {
  if (!given.defined() || given.layout() != at::kStrided || !(given.is_cpu() || given.is_cuda())) {
    throw Error(AOTLOAD_ERROR_INVALID_ARGUMENT, "a tensor must be dense, on the CPU or a CUDA GPU");
  }
  const auto tensor = std::make_shared<at::Tensor>(given.resolve_conj().resolve_neg());
  const int device = tensor->is_cuda() ? int{tensor->device().index()} : int{AOTLOAD_CPU};
  return Tensor::wrap(tensor->data_ptr(), static_cast<int>(tensor->scalar_type()),
                      tensor->sizes().vec(), tensor->strides().vec(), device, tensor);
}

inline at::Tensor to_torch(const Tensor &tensor) {
  if (!tensor) return {};
  const auto index = static_cast<c10::DeviceIndex>(tensor.device());
  const at::Device device = index == AOTLOAD_CPU ? at::Device(at::kCPU) : at::Device(at::kCUDA, index);
  const auto options = at::TensorOptions(device).dtype(static_cast<at::ScalarType>(tensor.dtype()));
  if (tensor.numel() == 0) return at::empty_strided(tensor.shape(), tensor.strides(), options);
  return at::from_blob(tensor.data(), tensor.shape(), tensor.strides(), [tensor](void *) {}, options);
}

class AOTIModelPackageLoader {
 public:
  using Metadata = std::unordered_map<std::string, std::string>;
  using Constants = std::unordered_map<std::string, at::Tensor>;

  AOTIModelPackageLoader(const std::string &model_package_path,
                         const std::string &model_name = "model",
                         bool /* run_single_threaded */ = false, size_t num_runners = 1,
                         c10::DeviceIndex device_index = -1, bool /* use_stream_affinity */ = false)
      : model_(model_package_path,
               options_for(model_package_path, model_name, num_runners, device_index)) {}

  // For aotload's own options.
  explicit AOTIModelPackageLoader(Model model) : model_(std::move(model)) {}

  std::vector<at::Tensor> run(const std::vector<at::Tensor> &inputs, void *stream_handle = nullptr) {
    std::vector<Tensor> given;
    for (const at::Tensor &input : inputs) {
      given.push_back(from_torch(input));
      if (!stream_handle) wait_for_current_stream(input);
    }
    std::vector<at::Tensor> outputs;
    for (const Tensor &output : model_.run(given, stream_handle)) outputs.push_back(to_torch(output));
    return outputs;
  }

  std::vector<at::Tensor> boxed_run(std::vector<at::Tensor> &&inputs, void *stream_handle = nullptr) {
    const std::vector<at::Tensor> taken = std::move(inputs);
    return run(taken, stream_handle);
  }

  Metadata get_metadata() { return unordered(model_.metadata()); }

  static Metadata load_metadata_from_package(const std::string &model_package_path,
                                             const std::string &model_name) {
    return unordered(read_metadata(model_package_path, choosing(model_name)));
  }

  std::vector<std::string> get_call_spec() {
    const auto [inputs, outputs] = model_.call_spec();
    return {inputs, outputs};
  }

  std::vector<std::string> get_constant_fqns() {
    std::vector<std::string> names;
    for (const Constant &constant : model_.constants()) names.push_back(constant.name);
    return names;
  }

  void load_constants(const Constants &constants_map, bool use_inactive, bool check_full_update,
                      bool user_managed = false, bool /* allow_h2d_copy */ = false) {
    if (use_inactive) {
      throw Error(AOTLOAD_ERROR_UNSUPPORTED,
                  "aotload keeps one copy of the weights, and has no inactive buffer");
    }
    for (const Constant &constant : model_.constants()) {
      if (check_full_update && constant.is_parameter && !constants_map.count(constant.name)) {
        throw Error(AOTLOAD_ERROR_INVALID_ARGUMENT, "a full update also needs " + constant.name);
      }
    }
    std::map<std::string, Tensor> values;
    for (const auto &[name, tensor] : constants_map) {
      values.emplace(name, from_torch(tensor));
      wait_for_current_stream(tensor);
    }
    user_managed ? model_.share_constants(values) : model_.write_constants(values);
  }

  void update_constant_buffer(const Constants &tensor_map, bool use_inactive,
                              bool validate_full_updates, bool user_managed = false) {
    load_constants(tensor_map, use_inactive, validate_full_updates, user_managed);
  }

  Model &model() noexcept { return model_; }

 private:
  static Metadata unordered(const Info &info) { return {info.begin(), info.end()}; }

  // With no name, aotload takes the only model, or the one called "model".
  static Options choosing(const std::string &model_name) {
    return model_name == "model" ? Options() : Options{{"model", model_name}};
  }

  static Options options_for(const std::string &path, const std::string &model_name,
                             size_t num_runners, int index) {
    Options options = choosing(model_name);
    // As under torch, the weights may follow the load.
    options.set("defer_weights", "true").set("runners", std::to_string(num_runners));
    if ((index >= 0 || at::hasCUDA()) && read_metadata(path, options)["AOTI_DEVICE_KEY"] == "cuda") {
      if (index < 0) index = c10::impl::VirtualGuardImpl(at::kCUDA).getDevice().index();
      options.set("device", "cuda:" + std::to_string(index));
    }
    return options;
  }

  // Through torch's device interface, so that no CUDA header is needed.
  static void wait_for_current_stream(const at::Tensor &tensor) {
    if (tensor.is_cuda()) {
      c10::impl::VirtualGuardImpl(at::kCUDA).getStream(tensor.device()).synchronize();
    }
  }

  Model model_;
};

}  // namespace aotload

#endif
