// aotload for C++17: types that own their objects, and exceptions in place of error objects.
//
// aotload.h says what each function does, which options it takes, and what threads may do.
#ifndef AOTLOAD_HPP
#define AOTLOAD_HPP

#include <complex>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "aotload.h"

namespace aotload {

class Error : public std::runtime_error {
 public:
  Error(int kind, const std::string &message) : std::runtime_error(message), kind_(kind) {}

  // One of AOTLOAD_ERROR_*.
  int kind() const noexcept { return kind_; }

 private:
  int kind_;
};

using Info = std::map<std::string, std::string>;
using Shape = std::vector<int64_t>;

namespace detail {

template <auto free>
struct Deleter {
  template <class T>
  void operator()(T *object) const noexcept {
    free(object);
  }
};

template <class T, auto free>
using Owned = std::unique_ptr<T, Deleter<free>>;

inline void check(aotload_error *error) {
  if (const Owned<aotload_error, aotload_error_free> owned{error}) {
    throw Error(aotload_error_kind(error), aotload_error_message(error));
  }
}

// Calls a function whose last parameter receives a new object.
template <class T, class Function, class... Arguments>
T *make(Function function, Arguments... arguments) {
  T *object = nullptr;
  check(function(arguments..., &object));
  return object;
}

template <class Function, class... Arguments>
Info make_info(Function function, Arguments... arguments) {
  const Owned<aotload_info, aotload_info_free> info{make<aotload_info>(function, arguments...)};
  size_t count = 0;
  check(aotload_info_count(info.get(), &count));
  Info entries;
  for (size_t index = 0; index < count; index++) {
    const char *key = nullptr, *value = nullptr;
    check(aotload_info_entry(info.get(), index, &key, &value));
    entries.emplace(key, value);
  }
  return entries;
}

// C would silently stop reading at a NUL.
inline const char *c_string(const std::string &text) {
  if (text.find('\0') != std::string::npos) {
    throw Error(AOTLOAD_ERROR_INVALID_ARGUMENT, "a string has a NUL character in it");
  }
  return text.c_str();
}

}  // namespace detail

// The element type of T, such as AOTLOAD_FLOAT64 for double.
template <class T>
constexpr int dtype_of() {
  if constexpr (std::is_same_v<T, bool>) return AOTLOAD_BOOL;
  else if constexpr (std::is_same_v<T, float>) return AOTLOAD_FLOAT32;
  else if constexpr (std::is_same_v<T, double>) return AOTLOAD_FLOAT64;
  else if constexpr (std::is_same_v<T, std::complex<float>>) return AOTLOAD_COMPLEX64;
  else if constexpr (std::is_same_v<T, std::complex<double>>) return AOTLOAD_COMPLEX128;
  else {
    static_assert(std::is_integral_v<T> && sizeof(T) <= 8, "no tensor has elements of this type");
    constexpr bool is_signed = std::is_signed_v<T>;
    if (sizeof(T) == 1) return is_signed ? AOTLOAD_INT8 : AOTLOAD_UINT8;
    if (sizeof(T) == 2) return is_signed ? AOTLOAD_INT16 : AOTLOAD_UINT16;
    if (sizeof(T) == 4) return is_signed ? AOTLOAD_INT32 : AOTLOAD_UINT32;
    return is_signed ? AOTLOAD_INT64 : AOTLOAD_UINT64;
  }
}

// For example, {{"threads", "4"}, {"device", "cpu"}}.
class Options {
 public:
  Options() : options_(detail::make<aotload_options>(aotload_options_new)) {}

  Options(std::initializer_list<std::pair<std::string, std::string>> entries) : Options() {
    for (const auto &[name, value] : entries) set(name, value);
  }

  Options &set(const std::string &name, const std::string &value) {
    detail::check(aotload_options_set(get(), detail::c_string(name), detail::c_string(value)));
    return *this;
  }

  aotload_options *get() const noexcept { return options_.get(); }

 private:
  detail::Owned<aotload_options, aotload_options_free> options_;
};

// Copies of a tensor share its elements.
class Tensor {
 public:
  // No tensor, as for an output that is None in Python.
  Tensor() = default;

  // Takes ownership.
  explicit Tensor(aotload_tensor *tensor) : tensor_(tensor, aotload_tensor_free) {}

  // Over your own row-major array on the host, which is not copied.
  template <class T>
  static Tensor wrap(T *data, const Shape &shape) {
    static_assert(!std::is_const_v<T>, "a model may write to its inputs");
    return wrap(data, dtype_of<T>(), shape);
  }

  // No strides mean row-major. `owner` is kept for as long as aotload needs the memory.
  static Tensor wrap(void *data, int dtype, const Shape &shape, const Shape &strides = {},
                     int device = AOTLOAD_CPU, std::shared_ptr<const void> owner = nullptr) {
    if (!strides.empty() && strides.size() != shape.size()) {
      throw Error(AOTLOAD_ERROR_INVALID_ARGUMENT, "shape and strides differ in length");
    }
    using Owner = std::shared_ptr<const void>;
    auto kept = owner.use_count() ? std::make_unique<Owner>(std::move(owner)) : nullptr;
    const aotload_release_callback release = [](void *it) { delete static_cast<Owner *>(it); };
    auto *tensor = detail::make<aotload_tensor>(
        aotload_tensor_wrap, data, dtype, shape.size(), shape.data(),
        strides.empty() ? nullptr : strides.data(), device, release, kept.get());
    kept.release();
    return Tensor(tensor);
  }

  static Tensor from_dlpack(DLManagedTensorVersioned *managed) {
    return Tensor(detail::make<aotload_tensor>(aotload_tensor_from_dlpack, managed));
  }

  DLManagedTensorVersioned *to_dlpack() const {
    return detail::make<DLManagedTensorVersioned>(aotload_tensor_to_dlpack, get());
  }

  int dtype() const {
    int dtype = AOTLOAD_UNKNOWN;
    detail::check(aotload_tensor_layout(get(), &dtype, nullptr, nullptr, nullptr));
    return dtype;
  }

  Shape shape() const {
    size_t ndim = 0;
    const int64_t *shape = nullptr;
    detail::check(aotload_tensor_layout(get(), nullptr, &ndim, &shape, nullptr));
    return Shape(shape, shape + ndim);
  }

  Shape strides() const {
    size_t ndim = 0;
    const int64_t *strides = nullptr;
    detail::check(aotload_tensor_layout(get(), nullptr, &ndim, nullptr, &strides));
    return Shape(strides, strides + ndim);
  }

  size_t numel() const {
    size_t count = 1;
    for (const int64_t size : shape()) count *= static_cast<size_t>(size);
    return count;
  }

  int device() const {
    int device = AOTLOAD_CPU;
    detail::check(aotload_tensor_data(get(), nullptr, &device));
    return device;
  }

  // The first element, on device(). The others lie at strides().
  void *data() const {
    void *data = nullptr;
    detail::check(aotload_tensor_data(get(), &data, nullptr));
    return data;
  }

  // These three copy a result to the host, in row-major order.
  void copy_to(void *buffer, int dtype, size_t count) const {
    detail::check(aotload_tensor_copy_to(get(), buffer, dtype, count));
  }

  template <class T>
  void copy_to(T *buffer, size_t count) const {
    copy_to(buffer, dtype_of<T>(), count);
  }

  template <class T>
  std::vector<T> to_vector() const {
    static_assert(!std::is_same_v<T, bool>, "std::vector<bool> is no array: use copy_to");
    std::vector<T> values(numel());
    copy_to(values.data(), values.size());
    return values;
  }

  explicit operator bool() const noexcept { return get() != nullptr; }
  aotload_tensor *get() const noexcept { return tensor_.get(); }

 private:
  std::shared_ptr<aotload_tensor> tensor_;
};

struct Input {
  std::string name;
  int dtype;
  Shape min_shape, max_shape;
};

struct Constant {
  std::string name;
  int dtype;
  Shape shape;
  bool is_parameter;
};

class Model {
 public:
  explicit Model(const std::string &path, const Options &options = {})
      : model_(detail::make<aotload_model>(aotload_model_load, detail::c_string(path),
                                           options.get())) {}

  static Model from_bytes(const void *bytes, size_t size, const Options &options = {}) {
    return Model(detail::make<aotload_model>(aotload_model_load_bytes, bytes, size, options.get()));
  }

  std::vector<Tensor> run(const std::vector<Tensor> &inputs, void *stream = nullptr) const {
    std::vector<aotload_tensor *> given, made(counts().outputs);
    for (const Tensor &input : inputs) given.push_back(input.get());
    std::vector<detail::Owned<aotload_tensor, aotload_tensor_free>> owned(made.size());
    detail::check(
        aotload_model_run(get(), given.data(), given.size(), made.data(), made.size(), stream));
    // All get an owner before anything else can throw.
    for (size_t index = 0; index < made.size(); index++) owned[index].reset(made[index]);
    std::vector<Tensor> outputs;
    for (auto &output : owned) outputs.push_back(Tensor(output.release()));
    return outputs;
  }

  std::vector<Input> inputs() const {
    std::vector<Input> all(counts().inputs);
    for (size_t index = 0; index < all.size(); index++) {
      const char *name = nullptr;
      int dtype = AOTLOAD_UNKNOWN;
      size_t ndim = 0;
      const int64_t *least = nullptr, *most = nullptr;
      detail::check(aotload_model_input(get(), index, &name, &dtype, &ndim, &least, &most));
      all[index] = {name, dtype, Shape(least, least + ndim), Shape(most, most + ndim)};
    }
    return all;
  }

  std::vector<std::string> output_names() const {
    std::vector<std::string> all(counts().outputs);
    for (size_t index = 0; index < all.size(); index++) {
      const char *name = nullptr;
      detail::check(aotload_model_output(get(), index, &name));
      all[index] = name;
    }
    return all;
  }

  std::vector<Constant> constants() const {
    std::vector<Constant> all(counts().constants);
    for (size_t index = 0; index < all.size(); index++) {
      const char *name = nullptr;
      int dtype = AOTLOAD_UNKNOWN, is_parameter = 0;
      size_t ndim = 0;
      const int64_t *shape = nullptr;
      detail::check(
          aotload_model_constant(get(), index, &name, &dtype, &ndim, &shape, &is_parameter));
      all[index] = {name, dtype, Shape(shape, shape + ndim), is_parameter != 0};
    }
    return all;
  }

  // Of the inputs, and of the outputs.
  std::pair<std::string, std::string> call_spec() const {
    const char *inputs = nullptr, *outputs = nullptr;
    detail::check(aotload_model_call_spec(get(), &inputs, &outputs));
    return {inputs, outputs};
  }

  Info metadata() const { return detail::make_info(aotload_model_metadata, get()); }
  Info report() const { return detail::make_info(aotload_model_report, get()); }

  Tensor read_constant(const std::string &name) const {
    return Tensor(
        detail::make<aotload_tensor>(aotload_model_read_constant, get(), detail::c_string(name)));
  }

  void write_constants(const std::map<std::string, Tensor> &values, void *stream = nullptr) {
    give(aotload_model_write_constants, values, stream);
  }

  void share_constants(const std::map<std::string, Tensor> &values, void *stream = nullptr) {
    give(aotload_model_share_constants, values, stream);
  }

  void replace_weights(const std::vector<std::string> &paths) {
    std::vector<const char *> given;
    for (const std::string &path : paths) given.push_back(detail::c_string(path));
    detail::check(aotload_model_replace_weights(get(), given.data(), given.size()));
  }

  aotload_model *get() const noexcept { return model_.get(); }

 private:
  struct Counts {
    size_t inputs, outputs, constants;
  };

  explicit Model(aotload_model *model) : model_(model) {}

  Counts counts() const {
    Counts counts{};
    detail::check(aotload_model_counts(get(), &counts.inputs, &counts.outputs, &counts.constants));
    return counts;
  }

  template <class Function>
  void give(Function function, const std::map<std::string, Tensor> &values, void *stream) {
    std::vector<const char *> names;
    std::vector<aotload_tensor *> tensors;
    for (const auto &[name, tensor] : values) {
      names.push_back(detail::c_string(name));
      tensors.push_back(tensor.get());
    }
    detail::check(function(get(), names.data(), tensors.data(), names.size(), stream));
  }

  detail::Owned<aotload_model, aotload_model_free> model_;
};

inline Info read_metadata(const std::string &path, const Options &options = {}) {
  return detail::make_info(aotload_read_metadata, detail::c_string(path), options.get());
}

struct Message {
  std::string role, content;
};

class Engine {
 public:
  // Returns whether to go on. If it throws, the text ends and the call throws the same.
  using OnToken = std::function<bool(uint32_t token, std::string_view text)>;

  explicit Engine(const std::string &path, const Options &options = {})
      : engine_(detail::make<aotload_engine>(aotload_engine_load, detail::c_string(path),
                                             options.get())) {}

  static Engine from_bytes(const void *bytes, size_t size, const Options &options = {}) {
    return Engine(
        detail::make<aotload_engine>(aotload_engine_load_bytes, bytes, size, options.get()));
  }

  Info generate(const std::string &prompt, const Options &options = {},
                const OnToken &on_token = {}) {
    return complete(on_token, aotload_engine_generate, detail::c_string(prompt), options.get());
  }

  Info chat(const std::vector<Message> &messages, const Options &options = {},
            const OnToken &on_token = {}) {
    std::vector<const char *> roles, contents;
    for (const Message &message : messages) {
      roles.push_back(detail::c_string(message.role));
      contents.push_back(detail::c_string(message.content));
    }
    return complete(on_token, aotload_engine_chat, roles.data(), contents.data(), roles.size(),
                    options.get());
  }

  Info report() const { return detail::make_info(aotload_engine_report, get()); }
  aotload_engine *get() const noexcept { return engine_.get(); }

 private:
  struct Listener {
    const OnToken &on_token;
    std::exception_ptr thrown;

    static int call(void *context, uint32_t token, const char *text, size_t length) noexcept {
      auto &self = *static_cast<Listener *>(context);
      try {
        return self.on_token && !self.on_token(token, {text, length});
      } catch (...) {
        self.thrown = std::current_exception();
        return 1;
      }
    }
  };

  explicit Engine(aotload_engine *engine) : engine_(engine) {}

  template <class Function, class... Arguments>
  Info complete(const OnToken &on_token, Function function, Arguments... arguments) {
    Listener listener{on_token, nullptr};
    Info completion = detail::make_info(function, get(), arguments..., &Listener::call, &listener);
    if (listener.thrown) std::rethrow_exception(listener.thrown);
    return completion;
  }

  detail::Owned<aotload_engine, aotload_engine_free> engine_;
};

}  // namespace aotload

#endif
