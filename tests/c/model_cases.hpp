// Loading, tensors, runs and weights.
#include <ATen/dlpack.h>

#include <fstream>
#include <sstream>
#include <thread>

using aotload::Model;
using aotload::Shape;
using aotload::Tensor;
using aotload::detail::check;

static std::string bytes_of(const std::string &path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

CASE(a_model_describes_itself) {
  const Model model(demo, {{"threads", "  1 "}});
  const auto input = model.inputs().at(0);
  EXPECT(input.name == "0" && input.dtype == AOTLOAD_INT32);
  EXPECT(input.min_shape == Shape{1, 2} && input.max_shape == Shape{1, 256});
  EXPECT(model.metadata().at("AOTI_DEVICE_KEY") == "cpu");
  EXPECT(model.metadata() == aotload::read_metadata(demo));
  const auto report = model.report();
  EXPECT(report.at("backend") == "native" && report.at("threads") == "1");
  EXPECT(report.at("working_memory.peak_bytes") == "0" && !report.count("cuda_graphs.launches"));
  logits_of(model);
  EXPECT(model.report().at("working_memory.peak_bytes") != "0");
  EXPECT(Model(fixtures + "/artifacts/2.6-bf16.pt2").inputs().at(0).dtype == AOTLOAD_UNKNOWN);
  REFUSED(INVALID_ARGUMENT, "index 1 is out of range", check(aotload_model_output(model.get(), 1, nullptr)));
}

CASE(bytes_load_as_their_file_does) {
  const Model model = [] {
    const std::string bytes = bytes_of(demo);
    REFUSED(BAD_ARTIFACT, "the artifact in memory", Model::from_bytes(bytes.data(), 100000));
    REFUSED(BAD_ARTIFACT, "the artifact in memory", Model::from_bytes(bytes.data(), 0));
    REFUSED(OUT_OF_MEMORY, "cannot be copied", Model::from_bytes(bytes.data(), -1));
    return Model::from_bytes(bytes.data(), bytes.size());
  }();
  const std::string other = bytes_of(fixtures + "/artifacts/2.8-strided.so");
  EXPECT(Model::from_bytes(other.data(), other.size()).constants().size() != model.constants().size());
  EXPECT(logits_of(model) == logits_of(Model(demo)));
}

CASE(a_wrong_file_or_option_is_named) {
  REFUSED(IO, "absent.pt2", Model("absent.pt2"));
  REFUSED(BAD_ARTIFACT, "tokenizer.json", Model(fixtures + "/demo/tokenizer.json"));
  REFUSED(UNSUPPORTED, "the option libtorch", Model(fixtures + "/artifacts/2.5-linked.so"));
  REFUSED(INVALID_ARGUMENT, "no option \"thread\"", Model(demo, {{"thread", "1"}}));
  REFUSED(INVALID_ARGUMENT, "threads is a whole number", Model(demo, {{"threads", "-1"}}));
  REFUSED(INVALID_ARGUMENT, "true or false", Model(demo, {{"offload", "\xff"}}));
  REFUSED(INVALID_ARGUMENT, "the option device", Model(demo, {{"device", "cuda"}}));
  REFUSED(INVALID_ARGUMENT, "NUL", Model(demo + std::string("\0x", 2)));
}

CASE(a_wrong_input_is_refused_and_the_model_goes_on) {
  const Model model(demo);
  const auto right = logits_of(model);
  int32_t numbers[3] = {};
  int64_t wide[3] = {};
  const Tensor positions = Tensor::wrap(numbers, {3});
  REFUSED(INVALID_ARGUMENT, "are 2 and 1, not 1 and 1", model.run({positions}));
  REFUSED(INVALID_ARGUMENT, "inputs[0] is NULL", model.run({Tensor(), positions}));
  REFUSED(INVALID_ARGUMENT, "not int64 [1, 3]", model.run({Tensor::wrap(wide, {1, 3}), positions}));
  REFUSED(INVALID_ARGUMENT, "takes no stream", model.run({Tensor::wrap(numbers, {1, 3}), positions}, wide));
  REFUSED(INVALID_ARGUMENT, "on cuda:0", model.run({Tensor::wrap(numbers, AOTLOAD_INT32, {1, 3}, {}, 0), positions}));
  REFUSED(FAILED, "index out of bounds", logits_of(model, 1 << 20));
  EXPECT(logits_of(model) == right);
}

CASE(a_wrong_tensor_is_refused_and_stays_the_callers) {
  float values[4] = {};
  REFUSED(INVALID_ARGUMENT, "negative", Tensor::wrap(values, {2, -2}));
  REFUSED(INVALID_ARGUMENT, "larger than any memory", Tensor::wrap(values, {INT64_MAX, INT64_MAX}));
  REFUSED(INVALID_ARGUMENT, "larger than any memory", Tensor::wrap(values, AOTLOAD_FLOAT32, {3}, {INT64_MAX}));
  REFUSED(INVALID_ARGUMENT, "at most 64", Tensor::wrap(values, Shape(65, 1)));
  REFUSED(INVALID_ARGUMENT, "dtype 8", Tensor::wrap(values, 8, {1}));
  REFUSED(INVALID_ARGUMENT, "device -2", Tensor::wrap(values, AOTLOAD_FLOAT32, {1}, {}, -2));
  const auto owner = std::make_shared<int>();
  REFUSED(INVALID_ARGUMENT, "data is NULL", Tensor::wrap(nullptr, AOTLOAD_FLOAT32, {1}, {}, AOTLOAD_CPU, owner));
  EXPECT(owner.use_count() == 1);
  EXPECT(Tensor::wrap(nullptr, AOTLOAD_FLOAT32, {0, 3}).numel() == 0);
  REFUSED(INVALID_ARGUMENT, "the buffer has 4", Model(demo).read_constant("norm.weight").copy_to(values, 4));
}

CASE(a_model_works_on_the_callers_memory_and_results_outlive_it) {
  std::vector<float> changed(16, 2), threes(60, 3);
  std::complex<float> pairs[] = {{1, 2}, {3, 4}};
  const auto wrap = [&](const Shape &shape) { return Tensor::wrap(threes.data(), shape); };
  std::vector<Tensor> outputs;
  {
    const Model model(fixtures + "/artifacts/2.16-signatures.pt2");
    EXPECT(model.inputs().at(4).name == "fours.1" && model.output_names().at(5) == "doubled");
    outputs = model.run({Tensor::wrap(changed.data(), {4, 4}), wrap({4, 4}), wrap({4, 3, 5}), wrap({8}),
                         wrap({8}), wrap({3, 5}), wrap({4, 5}), Tensor::wrap(pairs, {2})});
  }
  EXPECT(changed == std::vector<float>(16, 3));
  EXPECT(outputs[1].to_vector<float>() == std::vector<float>(16, 9));
  EXPECT(outputs[2].shape() == Shape{3, 5} && *static_cast<float *>(outputs[2].data()) == 12);
  EXPECT(outputs[5].to_vector<std::complex<float>>().at(1) == std::complex<float>(6, 8));
}

CASE(dlpack_passes_both_ways_with_no_copy) {
  int32_t tokens[] = {-1, 0, -1, 48, -1, 79}, positions[] = {0, 1, 2};
  int64_t shape[] = {1, 3}, strides[] = {6, 2};
  int deletions = 0;
  DLManagedTensorVersioned given{{1, 0}, &deletions, [](auto *it) { ++*static_cast<int *>(it->manager_ctx); },
                                 DLPACK_FLAG_BITMASK_READ_ONLY,
                                 {tokens, {kDLCPU, 0}, 2, {kDLInt, 32, 1}, shape, strides, 4}};
  REFUSED(INVALID_ARGUMENT, "read-only", Tensor::from_dlpack(&given));
  given.flags = 0, given.version.major = 2;
  REFUSED(INVALID_ARGUMENT, "DLPack 2", Tensor::from_dlpack(&given));
  given.version.major = 1, given.dl_tensor.dtype.bits = 24;
  REFUSED(INVALID_ARGUMENT, "int24", Tensor::from_dlpack(&given));
  given.dl_tensor.dtype.bits = 32;

  DLManagedTensorVersioned *result;
  {
    const Tensor input = Tensor::from_dlpack(&given);
    const Tensor output = Model(demo).run({input, Tensor::wrap(positions, {3})})[0];
    result = output.to_dlpack();
    EXPECT(input.data() == tokens + 1 && result->dl_tensor.data == output.data() && deletions == 0);
  }
  const DLTensor &view = result->dl_tensor;
  EXPECT(deletions == 1 && view.dtype.code == kDLBfloat && view.shape[2] == 768);
  const auto *values = static_cast<uint16_t *>(view.data);
  EXPECT(std::vector<uint16_t>(values, values + 3 * 768) == logits_of(Model(demo)));
  result->deleter(result);
}

CASE(constants_are_copied_or_shared) {
  Model model(demo);
  const uint16_t usual = logits_of(model)[0];
  const auto weight = std::make_shared<std::vector<uint16_t>>(bits_of(model.read_constant("norm.weight")));
  const auto twice = [&] { for (uint16_t &value : *weight) value += doubling; };
  const auto view = [&] {
    return Tensor::wrap(weight->data(), AOTLOAD_BFLOAT16, {int64_t(weight->size())}, {}, AOTLOAD_CPU, weight);
  };
  twice();
  REFUSED(INVALID_ARGUMENT, "absent", model.write_constants({{"norm.weight", view()}, {"zz.absent", view()}}));
  EXPECT(logits_of(model)[0] == usual);
  model.write_constants({{"norm.weight", view()}});
  twice();
  EXPECT(logits_of(model)[0] == usual + doubling && weight.use_count() == 1);
  model.share_constants({{"norm.weight", view()}});
  twice();
  EXPECT(logits_of(model)[0] == usual + 3 * doubling && weight.use_count() == 2);
  model = Model(demo);
  EXPECT(weight.use_count() == 1);
}

CASE(weights_come_from_files_at_the_load_or_later) {
  const std::string stem = fixtures + "/artifacts/2.8-weightless-folded", weights = stem + ".weights.safetensors";
  std::vector<float> ones(48, 1);
  const auto result = [&](const Model &model) {
    return model.run({Tensor::wrap(ones.data(), {3, 16})})[0].to_vector<float>();
  };
  REFUSED(INVALID_ARGUMENT, "the option weights", Model(stem + ".so"));
  Model later(stem + ".so", {{"defer_weights", "true"}});
  REFUSED(INVALID_ARGUMENT, "", result(later));
  later.replace_weights({weights});
  EXPECT(result(later) == result(Model(stem + ".so", {{"weights", weights}})));
}

CASE(threads_share_a_model_while_its_weights_change) {
  Model model(demo);
  const auto usual = logits_of(model);
  const Tensor weight = model.read_constant("norm.weight");
  std::vector<std::thread> threads;
  for (int count = 0; count < 3; count++) {
    threads.emplace_back([&] {
      for (int call = 0; call < 30; call++) EXPECT(logits_of(model) == usual);
    });
  }
  for (int call = 0; call < 30; call++) model.write_constants({{"norm.weight", weight}});
  for (std::thread &thread : threads) thread.join();
}
