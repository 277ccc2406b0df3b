// A program made of named cases. test_cases.py runs each in a process of its own.
#include <aotload.hpp>
#include <cstdio>
#include <cstdlib>

#define EXPECT(...) ((__VA_ARGS__) ? void() : fail(__FILE__, __LINE__, #__VA_ARGS__))

// The statement must throw an error of that kind, with those words in its message.
#define REFUSED(kind_name, words, ...)                                                            \
  try {                                                                                           \
    __VA_ARGS__;                                                                                  \
    fail(__FILE__, __LINE__, "it was accepted");                                                  \
  } catch (const aotload::Error &error) {                                                         \
    const std::string message = error.what();                                                     \
    if (error.kind() != AOTLOAD_ERROR_##kind_name || message.find(words) == std::string::npos) {  \
      fail(__FILE__, __LINE__, "kind " + std::to_string(error.kind()) + ": " + message);          \
    }                                                                                             \
  }

#define CASE(name)                                                  \
  static void name();                                               \
  static const bool name##_is_listed = (cases[#name] = name, true); \
  static void name()

inline std::map<std::string, void (*)()> cases;
inline std::string fixtures, demo;

[[noreturn]] inline void fail(const char *file, int line, const std::string &what) {
  std::fprintf(stderr, "%s:%d: %s\n", file, line, what.c_str());
  std::_Exit(1);
}

// The demo computes in bf16. Adding this to a number's bits doubles it.
constexpr uint16_t doubling = 1 << 7;

inline std::vector<uint16_t> bits_of(const aotload::Tensor &tensor) {
  std::vector<uint16_t> bits(tensor.numel());
  tensor.copy_to(bits.data(), AOTLOAD_BFLOAT16, bits.size());
  return bits;
}

inline std::vector<uint16_t> logits_of(const aotload::Model &model, int32_t last_token = 79) {
  int32_t tokens[] = {0, 48, last_token}, positions[] = {0, 1, 2};
  using aotload::Tensor;
  return bits_of(model.run({Tensor::wrap(tokens, {1, 3}), Tensor::wrap(positions, {3})})[0]);
}

inline const aotload::Options &greedy() {
  static const aotload::Options options{{"temperature", "0"}, {"max_new_tokens", "8"}};
  return options;
}
