// first_call POTENTIAL: loads the example's potential, calls it on 64 atoms, and prints the energy,
// the time on CLOCK_MONOTONIC, and the process's memory. A macro chooses the loader.
#if defined(TORCH)
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <ATen/ops/from_blob.h>
using torch::inductor::AOTIModelPackageLoader;
#elif defined(AOTLOAD_WITH_TORCH)
#include <aotload_torch.hpp>
using aotload::AOTIModelPackageLoader;
#else
#include <aotload.hpp>
#endif

#include <chrono>
#include <fstream>
#include <iostream>

int main(int, char **argv) {
  constexpr int64_t atoms = 64, pair_count = atoms * (atoms - 1);
  std::vector<double> positions;
  std::vector<int64_t> pairs;
  for (int64_t i = 0; i < atoms; i++) {
    positions.insert(positions.end(), {1.1 * (i % 4), 1.1 * (i / 4 % 4), 1.1 * (i / 16)});
    for (int64_t j = 0; j < atoms; j++) {
      if (i != j) pairs.insert(pairs.end(), {i, j});
    }
  }
#if defined(TORCH) || defined(AOTLOAD_WITH_TORCH)
  AOTIModelPackageLoader loader(argv[1]);
  const auto outputs = loader.run({at::from_blob(positions.data(), {atoms, 3}, at::kDouble),
                                   at::from_blob(pairs.data(), {pair_count, 2}, at::kLong)});
  const double energy = outputs[0].item<double>();
#else
  const aotload::Model model(argv[1]);
  const auto outputs = model.run({aotload::Tensor::wrap(positions.data(), {atoms, 3}),
                                  aotload::Tensor::wrap(pairs.data(), {pair_count, 2})});
  const double energy = outputs[0].to_vector<double>()[0];
#endif
  const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
  std::cout << "Energy: " << energy << "\nNow: " << now.count() << '\n'
            << std::ifstream("/proc/self/status").rdbuf();
}
