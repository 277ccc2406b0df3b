// both_loaders POTENTIAL DEMO: the same code with torch's loader and with ours, in one process.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <ATen/ops/combinations.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/rand.h>
#include <algorithm>
#include <aotload_torch.hpp>

#include "cases.hpp"

using Torchs = torch::inductor::AOTIModelPackageLoader;
using Ours = aotload::AOTIModelPackageLoader;
using Tensors = std::vector<at::Tensor>;

template <class Loader>
Tensors results_of(Loader loader, const std::vector<Tensors> &calls, const std::string &name,
                   const at::Tensor &weight) {
  Tensors all;
  const auto keep = [&](const Tensors &outputs) { all.insert(all.end(), outputs.begin(), outputs.end()); };
  for (const Tensors &inputs : calls) keep(loader.run(inputs));
  std::unordered_map<std::string, at::Tensor> constants{{name, weight.clone()}};
  loader.load_constants(constants, false, false);
  keep(loader.boxed_run(Tensors(calls[0])));
  loader.load_constants(constants, false, false, /* user_managed */ true);
  constants[name].mul_(3);
  keep(loader.run(calls[0]));
  return all;
}

void compare(const std::string &path, const std::vector<Tensors> &calls, double tolerance) {
  Torchs torchs(path);
  Ours ours(path);
  EXPECT(ours.get_call_spec() == torchs.get_call_spec() && ours.get_metadata() == torchs.get_metadata());
  EXPECT(Ours::load_metadata_from_package(path, "model") == torchs.get_metadata());
  const auto names = ours.get_constant_fqns(), their_names = torchs.get_constant_fqns();
  EXPECT(std::is_permutation(names.begin(), names.end(), their_names.begin(), their_names.end()));
  REFUSED(INVALID_ARGUMENT, "a full update also needs", ours.load_constants({}, false, true));
  REFUSED(UNSUPPORTED, "no inactive buffer", ours.load_constants({}, true, false));
  REFUSED(INVALID_ARGUMENT, "must be dense", ours.run({at::Tensor(), at::Tensor()}));

  const at::Tensor weight = aotload::to_torch(ours.model().read_constant(names[0])).mul(2);
  EXPECT(aotload::to_torch(aotload::from_torch(weight)).data_ptr() == weight.data_ptr());
  const Tensors expected = results_of(Torchs(path), calls, names[0], weight);
  EXPECT(!expected.back().equal(torchs.run(calls[0]).back()));
  const Tensors native = results_of(Ours(path), calls, names[0], weight);
  const Tensors with_libtorch =
      results_of(Ours(aotload::Model(path, {{"backend", "libtorch"}})), calls, names[0], weight);
  for (const Tensors &found : {native, with_libtorch}) {
    EXPECT(found.size() == expected.size());
    double most = 0;
    for (size_t at = 0; at < found.size(); at++) {
      EXPECT(found[at].sizes() == expected[at].sizes() && found[at].dtype() == expected[at].dtype());
      const double off = found[at].sub(expected[at]).abs().max().div(expected[at].abs().max()).item<double>();
      if (!(off <= tolerance)) std::fprintf(stderr, "result %zu differs by %g\n", at, off);
      EXPECT(off <= tolerance);
      most = std::max(most, off);
    }
    std::printf("%s differs by %g of a result's largest value\n", path.c_str(), most);
  }
}

int main(int, char **argv) {
  at::manual_seed(0);
  std::vector<Tensors> clusters;
  for (const int64_t atoms : {5, 3, 40, 200}) {
    clusters.push_back({at::rand({atoms, 3}, at::kDouble).mul(4), at::combinations(at::arange(atoms))});
  }
  compare(argv[1], clusters, 1e-13);
  const at::Tensor positions = at::arange(20, at::kInt);
  compare(argv[2], {{positions.mul(30).unsqueeze(0), positions}}, /* three roundings of bf16 */ 3. / 128);
}
