// cases FIXTURES NAME: one case of the library's interface. They are one file, to compile once.
#include "cases.hpp"

#include "engine_cases.hpp"
#include "gpu_cases.hpp"
#include "host_cases.hpp"
#include "model_cases.hpp"

int main(int, char **argv) {
  fixtures = argv[1];
  demo = fixtures + "/demo/stories.pt2";
  cases.at(argv[2])();
}
