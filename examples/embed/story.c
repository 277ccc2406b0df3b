/* story MODEL PROMPT: continues the prompt, and prints each token as it comes. */
#include <aotload.h>
#include <stdio.h>

static int print(void *context, uint32_t token, const char *text, size_t length) {
  (void)token;
  return fwrite(text, 1, length, context) != length || fflush(context);
}

int main(int argc, char **argv) {
  if (argc != 3) return fputs("usage: story MODEL PROMPT\n", stderr), 2;
  aotload_engine *engine = NULL;
  aotload_options *options = NULL;

  aotload_error *error = aotload_engine_load(argv[1], NULL, &engine);
  if (!error) error = aotload_options_new(&options);
  if (!error) error = aotload_options_set(options, "temperature", "0");
  if (!error) error = aotload_options_set(options, "max_new_tokens", "8");
  if (!error) error = aotload_engine_generate(engine, argv[2], options, print, stdout, NULL);

  const int failed = error != NULL;
  if (failed) fprintf(stderr, "error: %s\n", aotload_error_message(error));
  else putchar('\n');
  aotload_error_free(error);
  aotload_options_free(options);
  aotload_engine_free(engine);
  return failed;
}
