// dynamics POTENTIAL STEPS: molecular dynamics of a cluster that gains an atom every ten steps.
// It prints each step's number of atoms and energy, and at the end the atoms' positions.
#include <aotload.hpp>
#include <cmath>
#include <cstdio>

constexpr double cutoff = 2.5, time_step = 0.02;

std::vector<int64_t> pairs_within_cutoff(const std::vector<double> &positions) {
  std::vector<int64_t> pairs;
  const int64_t atoms = positions.size() / 3;
  for (int64_t i = 0; i < atoms; i++) {
    for (int64_t j = 0; j < atoms; j++) {
      const double *a = &positions[3 * i], *b = &positions[3 * j];
      if (i != j && std::hypot(a[0] - b[0], a[1] - b[1], a[2] - b[2]) < cutoff) {
        pairs.insert(pairs.end(), {i, j});
      }
    }
  }
  return pairs;
}

void simulate(const aotload::Model &potential, int steps) {
  std::vector<double> positions, velocities;
  for (int step = 0, atoms = 0; step < steps; step++) {
    for (; atoms < 4 + step / 10; atoms++) {
      positions.insert(positions.end(), {1.1 * (atoms % 2), 1.2 * (atoms / 2 % 2), 1.3 * (atoms / 4)});
    }
    velocities.resize(positions.size());
    auto pairs = pairs_within_cutoff(positions);

    // The model reads both arrays where they lie.
    const auto outputs = potential.run({
        aotload::Tensor::wrap(positions.data(), {atoms, 3}),
        aotload::Tensor::wrap(pairs.data(), {int64_t(pairs.size() / 2), 2}),
    });
    const double energy = outputs[0].to_vector<double>()[0];
    const auto forces = outputs[1].to_vector<double>();

    for (size_t at = 0; at < positions.size(); at++) {
      velocities[at] += time_step * forces[at];
      positions[at] += time_step * velocities[at];
    }
    std::printf("%d %.17g\n", atoms, energy);
  }
  for (const double coordinate : positions) std::printf("%.17g\n", coordinate);
}

int main(int argc, char **argv) try {
  if (argc != 3) return std::fputs("usage: dynamics POTENTIAL STEPS\n", stderr), 2;
  simulate(aotload::Model(argv[1]), std::stoi(argv[2]));
} catch (const std::exception &error) {
  return std::fprintf(stderr, "error: %s\n", error.what()), 1;
}
