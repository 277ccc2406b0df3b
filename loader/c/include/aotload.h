/* aotload loads and runs the .so and .pt2 files that PyTorch's AOTInductor compiles.
 *
 * These rules hold for every function, unless its comment says otherwise.
 *
 * Errors.     A function that returns `aotload_error *` returns NULL on success. Otherwise the
 *             caller owns the error, and each object that the call would have made is NULL.
 * Arguments.  A NULL pointer, an object of the wrong type and a value out of range are errors.
 *             Arguments are only borrowed for the call. Text is UTF-8, except that a path may
 *             have any bytes.
 * Results.    The caller owns an object that comes through a `**` parameter, and frees it with the
 *             `_free` function of its type, which ignores NULL. A string or an array that comes
 *             through a `const **` parameter belongs to the object that was asked, and lasts until
 *             that is freed. Pass NULL for any number, string or array that you do not need.
 * Threads.    Any thread may call any function, and calls on one object may overlap. Free an object
 *             only after all other calls on it have returned.
 * Callbacks.  A callback must return: it may not throw or longjmp.
 *
 * Later versions only add functions, options, keys and enum values, so a compiled program keeps
 * working with them.
 */
#ifndef AOTLOAD_H
#define AOTLOAD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The version of this header. */
#define AOTLOAD_VERSION_MAJOR 0
#define AOTLOAD_VERSION_MINOR 1
#define AOTLOAD_VERSION_PATCH 0

/* The version of the library, such as "0.1.0". The string is static. */
const char *aotload_version(void);

/* ---- Errors -------------------------------------------------------------------------------- */

typedef struct aotload_error aotload_error;

/* Treat a kind that you do not know like AOTLOAD_ERROR_FAILED. */
enum {
  /* An argument, an option, an input, a weight or a prompt is wrong. */
  AOTLOAD_ERROR_INVALID_ARGUMENT = 1,
  /* A file cannot be read. */
  AOTLOAD_ERROR_IO = 2,
  /* The file is not an artifact, or is damaged. */
  AOTLOAD_ERROR_BAD_ARTIFACT = 3,
  /* The artifact needs something that aotload or this machine lacks. */
  AOTLOAD_ERROR_UNSUPPORTED = 4,
  /* The host or the GPU has no room. A model can run again afterwards. */
  AOTLOAD_ERROR_OUT_OF_MEMORY = 5,
  /* The file was overwritten while it was loaded. Load it again. */
  AOTLOAD_ERROR_FILE_CHANGED = 6,
  /* A GPU kernel has faulted, and CUDA refuses that device until the process ends. */
  AOTLOAD_ERROR_GPU_POISONED = 7,
  /* The model reported a failure, such as an index out of range. It can run again. */
  AOTLOAD_ERROR_FAILED = 8,
  /* A bug in aotload. Free the model or the engine. */
  AOTLOAD_ERROR_INTERNAL = 9
};

/* One of the kinds above, or 0 for NULL. */
int aotload_error_kind(const aotload_error *error);

/* What went wrong, and on a second line what to do, if that is known. It is for people, and may
 * change. It belongs to the error, and is "" for NULL. */
const char *aotload_error_message(const aotload_error *error);

void aotload_error_free(aotload_error *error);

/* ---- Options ------------------------------------------------------------------------------- */

/* Names and values, as text. A function that takes options lists the names that it knows, refuses
 * any other, and takes NULL for the defaults. A switch is "true" or "false", and a size is like
 * "512MiB". */
typedef struct aotload_options aotload_options;

aotload_error *aotload_options_new(aotload_options **options);

/* Copies both strings. They are checked when the options are used. Setting a name again replaces
 * its value, except that "weights", "op_library" and "stop" take several.
 *
 * No other thread may be using these options. */
aotload_error *aotload_options_set(aotload_options *options, const char *name, const char *value);

void aotload_options_free(aotload_options *options);

/* ---- Information --------------------------------------------------------------------------- */

/* Keys and values, as text, which never change. A NUL character in them has become U+FFFD. */
typedef struct aotload_info aotload_info;

/* A key that is not there is an error. */
aotload_error *aotload_info_get(const aotload_info *info, const char *key, const char **value);

aotload_error *aotload_info_count(const aotload_info *info, size_t *count);

aotload_error *aotload_info_entry(const aotload_info *info, size_t index, const char **key,
                                  const char **value);

void aotload_info_free(aotload_info *info);

/* ---- Tensors ------------------------------------------------------------------------------- */

/* A view of elements, which are the caller's or a model's result. Its layout never changes. */
typedef struct aotload_tensor aotload_tensor;

/* Element types. The numbers are those of PyTorch's `c10::ScalarType`. */
enum {
  AOTLOAD_UNKNOWN = -1,
  AOTLOAD_UINT8 = 0,
  AOTLOAD_INT8 = 1,
  AOTLOAD_INT16 = 2,
  AOTLOAD_INT32 = 3,
  AOTLOAD_INT64 = 4,
  AOTLOAD_FLOAT16 = 5,
  AOTLOAD_FLOAT32 = 6,
  AOTLOAD_FLOAT64 = 7,
  AOTLOAD_COMPLEX64 = 9,
  AOTLOAD_COMPLEX128 = 10,
  AOTLOAD_BOOL = 11,
  AOTLOAD_BFLOAT16 = 15,
  AOTLOAD_FLOAT8_E5M2 = 23,
  AOTLOAD_FLOAT8_E4M3FN = 24,
  AOTLOAD_UINT16 = 27,
  AOTLOAD_UINT32 = 28,
  AOTLOAD_UINT64 = 29
};

/* A device is the host, or else the index of a CUDA GPU. */
enum { AOTLOAD_CPU = -1 };

typedef void (*aotload_release_callback)(void *context);

/* A tensor over the caller's memory, which is not copied. `shape` and `strides` are, and have
 * `ndim` entries, up to 64. Strides count elements, and NULL means row-major. `data` may be NULL
 * if there are no elements.
 *
 * The memory must be writable, since a model may change its inputs. It must last as long as this
 * tensor, any output that is a view of it, and any model that shares it as a constant.
 * `release(context)` is called once none of them is left, on the thread that freed the last.
 * `release` may be NULL, and is not called if this function fails. */
aotload_error *aotload_tensor_wrap(void *data, int dtype, size_t ndim, const int64_t *shape,
                                   const int64_t *strides, int device,
                                   aotload_release_callback release, void *context,
                                   aotload_tensor **tensor);

/* Declared by dlpack.h, from version 1.0, which you may include before or after this header. */
struct DLManagedTensorVersioned;

/* Like aotload_tensor_wrap. On success aotload owns `managed`, and calls its deleter. On failure
 * it is still the caller's. A read-only tensor is refused. */
aotload_error *aotload_tensor_from_dlpack(struct DLManagedTensorVersioned *managed,
                                          aotload_tensor **tensor);

/* Another view of the same elements, which keeps them alive until the caller calls its deleter. */
aotload_error *aotload_tensor_to_dlpack(const aotload_tensor *tensor,
                                        struct DLManagedTensorVersioned **managed);

/* `strides` count elements. A result need not be row-major. */
aotload_error *aotload_tensor_layout(const aotload_tensor *tensor, int *dtype, size_t *ndim,
                                     const int64_t **shape, const int64_t **strides);

/* The address of the first element, which lasts as long as the tensor, and whose memory that is. */
aotload_error *aotload_tensor_data(const aotload_tensor *tensor, void **data, int *device);

/* Copies a result, from any device, to host memory in row-major order. `dtype` must be its type,
 * and `count` its number of elements. A tensor over the caller's own memory is refused. */
aotload_error *aotload_tensor_copy_to(const aotload_tensor *tensor, void *buffer, int dtype,
                                      size_t count);

void aotload_tensor_free(aotload_tensor *tensor);

/* ---- Models -------------------------------------------------------------------------------- */

/* A loaded artifact, with its own code and state. */
typedef struct aotload_model aotload_model;

/* Loads a .so, a .pt2 or the folder of an unzipped .pt2. On the CPU the weights stay in the file's
 * mapping. An artifact is native code, so load only what you would run as a program.
 *
 *   model           which of a package's models to load
 *   device          auto, cpu, cuda or cuda:N
 *   threads         how many threads compute; by default, one for each core
 *   memory          the most host memory; weights that do not fit are read from storage
 *   reserve         the size that the weights must leave for working memory
 *   runners         how many calls of aotload_model_run may run side by side; 1 by default
 *   weights         a safetensors file or folder, to fill or replace the artifact's weights
 *   defer_weights   a switch: load without weights, and refuse to run until they are given
 *   check_inputs    a switch, on by default: check the inputs' types and shapes
 *   trust_inputs    a switch: run a call that the artifact tells too little to check
 *   allow_small_sizes  a switch: try sizes below a dimension's recorded range
 *   seed            for the model's random operators
 *   exporter_cores  how many cores the machine had that exported a bare .so
 *   backend         auto, native or libtorch
 *   libtorch        the folder of the libtorch for that backend
 *   op_library      a library of custom operators for that backend
 *
 * For a GPU:
 *
 *   device_memory   the most that the model may allocate there
 *   offload         a switch: keep the weights that do not fit in host memory or in storage
 *   cuda_graphs     a switch: replay a call that repeats as one launch; on only for an engine
 *   load_mode       auto, mmap, read or direct
 *   chunk_size      the size of each copy to the GPU
 *   readers         how many threads read the weights
 */
aotload_error *aotload_model_load(const char *path, const aotload_options *options,
                                  aotload_model **model);

/* The same for the bytes of a .so or a .pt2. They are copied once, so the caller may free them. */
aotload_error *aotload_model_load_bytes(const void *bytes, size_t size,
                                        const aotload_options *options, aotload_model **model);

/* Runs the model, and returns when its outputs are ready. Calls beyond its "runners" wait.
 *
 * The counts must be the model's. An input is used where it lies, unless the model needs it on
 * another device or with other strides. No other thread may write an input during the call.
 *
 * The caller owns each output, which outlives the model. One that is None in Python is NULL.
 *
 * `stream` is the cudaStream_t whose queued work writes the inputs, or NULL for the default stream.
 * The model starts after that work, and any stream may use the outputs. On the CPU, pass NULL. */
aotload_error *aotload_model_run(const aotload_model *model, aotload_tensor *const *inputs,
                                 size_t input_count, aotload_tensor **outputs, size_t output_count,
                                 void *stream);

/* Constants are the model's parameters and buffers. */
aotload_error *aotload_model_counts(const aotload_model *model, size_t *inputs, size_t *outputs,
                                    size_t *constants);

/* The name is the input's keyword in Python, or else its position. Each size was exported for the
 * range from `min_shape` to `max_shape`, and a dynamic one usually takes 0 and 1 too. An artifact
 * from before torch 2.7 tells only the name: `dtype` is then AOTLOAD_UNKNOWN, and `ndim` is 0. */
aotload_error *aotload_model_input(const aotload_model *model, size_t index, const char **name,
                                   int *dtype, size_t *ndim, const int64_t **min_shape,
                                   const int64_t **max_shape);

/* The name is the output's key in Python, or else its position. */
aotload_error *aotload_model_output(const aotload_model *model, size_t index, const char **name);

/* `is_parameter` is 1 for a parameter, and 0 for a buffer. */
aotload_error *aotload_model_constant(const aotload_model *model, size_t index, const char **name,
                                      int *dtype, size_t *ndim, const int64_t **shape,
                                      int *is_parameter);

/* How the inputs and the outputs nest in Python, as the JSON of torch.utils._pytree. */
aotload_error *aotload_model_call_spec(const aotload_model *model, const char **inputs,
                                       const char **outputs);

/* What torch and the exporting program have noted in the package. */
aotload_error *aotload_model_metadata(const aotload_model *model, aotload_info **metadata);

/* The same for a file that is not loaded, none of whose code runs. It takes the options of
 * aotload_model_load. */
aotload_error *aotload_read_metadata(const char *path, const aotload_options *options,
                                     aotload_info **metadata);

/* What the load chose and cost, under keys such as "backend", "device", "threads", "seconds" and
 * "weight_bytes". The keys that start with "working_memory." and "cuda_graphs." tell of the runs
 * so far, apart from those that are under way. */
aotload_error *aotload_model_report(const aotload_model *model, aotload_info **report);

/* A copy of a constant's present values, in host memory. */
aotload_error *aotload_model_read_constant(const aotload_model *model, const char *name,
                                           aotload_tensor **tensor);

/* The next three functions wait for the runs that are under way, and later runs wait for them. If a
 * name, a type or a shape is wrong, nothing changes. */

/* Overwrites the named constants with a copy of the tensors. `stream` is as for a run. */
aotload_error *aotload_model_write_constants(aotload_model *model, const char *const *names,
                                             aotload_tensor *const *tensors, size_t count,
                                             void *stream);

/* The same with no copy: the model keeps the tensors' memory, and uses it where it lies. Each must
 * have its constant's device and strides, and no other thread may use it during a run. The caller
 * still frees the tensors, at any time. */
aotload_error *aotload_model_share_constants(aotload_model *model, const char *const *names,
                                             aotload_tensor *const *tensors, size_t count,
                                             void *stream);

/* Gives constants the values that these safetensors files, or folders of them, have under their
 * names. The files are mapped, or streamed to the GPU, so there is never a second copy. */
aotload_error *aotload_model_replace_weights(aotload_model *model, const char *const *paths,
                                             size_t count);

/* Ends the model's threads, unloads its code and frees its memory. */
void aotload_model_free(aotload_model *model);

/* ---- Text ---------------------------------------------------------------------------------- */

/* A language model with its tokenizer and its KV cache. It writes one text at a time, so calls
 * from several threads take turns. */
typedef struct aotload_engine aotload_engine;

/* It takes the options of aotload_model_load, except "runners", "defer_weights" and
 * "check_inputs", and also these:
 *
 *   tokenizer       its file or folder; by default, the package's own or the one beside it
 *   chat_template   llama2, llama3, chatml or a Jinja file; by default, the model's own
 *   kv_memory       the largest size of the KV cache
 *   prefill_chunk   the most tokens of a prompt in one call of the model
 *   speculation     false checks no guessed tokens, which changes only the speed
 */
aotload_error *aotload_engine_load(const char *path, const aotload_options *options,
                                   aotload_engine **engine);

/* The same for the bytes of a .so or a .pt2. They are copied once, so the caller may free them. */
aotload_error *aotload_engine_load_bytes(const void *bytes, size_t size,
                                         const aotload_options *options, aotload_engine **engine);

/* Gets each new token, on the caller's thread. `text` has `length` bytes and then a NUL, and lasts
 * until the callback returns. It holds whole characters, so it may be empty. Return 0 to go on, and
 * anything else to end the text. Using the same engine from here is an error. */
typedef int (*aotload_token_callback)(void *context, uint32_t token, const char *text,
                                      size_t length);

/* Continues the prompt. `callback` and `completion` may each be NULL.
 *
 *   max_new_tokens, min_new_tokens
 *   temperature, top_k, top_p, min_p, seed
 *   repetition_penalty, presence_penalty, frequency_penalty
 *   stop            a text before which to end
 *   ignore_eos      a switch: go on past the model's end-of-sequence tokens
 *
 * The completion has the keys "text", "stop_reason" (length, eos, stop, context or cancelled),
 * "prompt_tokens", "reused_tokens", "new_tokens", "seed", "prefill_seconds" and "decode_seconds". */
aotload_error *aotload_engine_generate(aotload_engine *engine, const char *prompt,
                                       const aotload_options *options,
                                       aotload_token_callback callback, void *context,
                                       aotload_info **completion);

/* The same for the answer to a conversation of `count` messages, which goes through the chat
 * template. A role is such as "system", "user" or "assistant". */
aotload_error *aotload_engine_chat(aotload_engine *engine, const char *const *roles,
                                   const char *const *contents, size_t count,
                                   const aotload_options *options, aotload_token_callback callback,
                                   void *context, aotload_info **completion);

/* As aotload_model_report, with "context", which is the most tokens in a text, and "tokenizer",
 * which says where the tokenizer was found, if there is one. */
aotload_error *aotload_engine_report(const aotload_engine *engine, aotload_info **report);

void aotload_engine_free(aotload_engine *engine);

#ifdef __cplusplus
}
#endif

#endif
