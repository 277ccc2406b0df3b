// The caller's own device memory and stream, on the simulator, whose streams run only when
// something waits for them.
#include <dlfcn.h>

template <class... Arguments>
static void cuda(const char *name, Arguments... arguments) {
  static void *const driver = dlopen("libcuda.so.1", RTLD_NOW);
  EXPECT(reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...) == 0);
}

// The model's last result is its first input times its transpose.
struct OnGpu {
  static constexpr size_t room = 4096;
  aotload::Model model;
  void *stream = nullptr;
  // A graph is for inputs at the same addresses.
  std::vector<aotload::Tensor> inputs;

  explicit OnGpu(const aotload::Options &options) : model(fixtures + "/cuda/2.11-only-cublas.so", options) {
    void *context;
    cuda("cuDevicePrimaryCtxRetain", &context, 0);
    cuda("cuCtxPushCurrent_v2", context);
    cuda("cuStreamCreate", &stream, /* CU_STREAM_NON_BLOCKING */ 1);
    for (const aotload::Input &input : model.inputs()) {
      void *data;
      cuda("cuMemAlloc_v2", &data, 4 * room);
      inputs.push_back(aotload::Tensor::wrap(data, input.dtype, input.min_shape, {}, 0));
      EXPECT(inputs.back().numel() <= room);
    }
  }

  float square_of(float value, void *told_stream) {
    const std::vector<float> values(room, value);
    for (const aotload::Tensor &input : inputs) {
      cuda("cuMemcpyHtoDAsync_v2", input.data(), values.data(), 4 * room, stream);
    }
    const aotload::Tensor result = model.run(inputs, told_stream).back();
    cuda("cuStreamSynchronize", stream);
    EXPECT(result.device() == 0);
    return result.to_vector<float>()[0] / 37;
  }
};

CASE(gpu_runs_wait_for_the_callers_stream) {
  OnGpu gpu({});
  EXPECT(gpu.square_of(2, gpu.stream) == 4);
  EXPECT(gpu.square_of(3, nullptr) != 9);
  EXPECT(gpu.model.report().at("gpu.shared_bytes") == "0");
  EXPECT(!gpu.model.report().count("cuda_graphs.captures"));
}

CASE(gpu_graphs_are_an_option_and_in_the_report) {
  OnGpu gpu({{"cuda_graphs", "true"}});
  for (float value = 1; value < 6; value++) EXPECT(gpu.square_of(value, gpu.stream) == value * value);
  const auto report = gpu.model.report();
  EXPECT(report.at("cuda_graphs.captures") == "1" && std::stoi(report.at("cuda_graphs.launches")) >= 3);
  EXPECT(!report.count("cuda_graphs.refusal"));
}

CASE(gpu_memory_that_is_too_little_is_an_error) {
  REFUSED(OUT_OF_MEMORY, "the option offload", OnGpu({{"device_memory", "150KB"}, {"reserve", "100000"}}));
}
