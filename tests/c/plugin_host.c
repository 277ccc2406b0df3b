/* plugin_host LIBRARY MODEL: opens and closes the library again and again, as a host of plugins
 * does. A model lives across each dlclose, and a thread that used the library ends after it. */
#define _POSIX_C_SOURCE 200809L
#include <aotload.h>
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>

#define CALL(name) (__extension__(__typeof__(name) *) dlsym(library, #name))

static volatile sig_atomic_t signals;
static aotload_engine *engine;

static void count(int number) { signals += number == SIGBUS; }

static void *use(void *arguments) {
  char **argv = arguments;
  void *library = dlopen(argv[1], RTLD_NOW);
  assert(library);
  if (!engine) assert(!CALL(aotload_engine_load)(argv[2], NULL, &engine));
  assert(!CALL(aotload_engine_generate)(engine, "Once", NULL, NULL, NULL, NULL));
  if (signals % 2) CALL(aotload_engine_free)(engine), engine = NULL;
  assert(dlclose(library) == 0);
  return NULL;
}

int main(int argc, char **argv) {
  const struct sigaction action = {.sa_handler = count};
  assert(argc == 3 && sigaction(SIGBUS, &action, NULL) == 0);
  for (int round = 1; round <= 4; round++) {
    pthread_t thread;
    assert(pthread_create(&thread, NULL, use, argv) == 0 && pthread_join(thread, NULL) == 0);
    /* aotload's handler is in front of ours by now, so its code must still be there. */
    assert(raise(SIGBUS) == 0 && signals == round);
  }
  return 0;
}
