// A planted fault, for LD_PRELOAD: the process holds more memory than aotload knows of.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

char* volatile kept;

__attribute__((constructor)) static void plant(void) {
  const char *host = getenv("PLANTED_HOST_BYTES"), *device = getenv("PLANTED_DEVICE_BYTES");
  if (host) memset(kept = malloc(atoll(host)), 1, atoll(host));
  if (!device) return;
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *start;
  ((int (*)(int))dlsym(driver, "cuInit"))(0);
  ((int (*)(void**, int))dlsym(driver, "cuDevicePrimaryCtxRetain"))(&context, 0);
  ((int (*)(void*))dlsym(driver, "cuCtxPushCurrent_v2"))(context);
  ((int (*)(void**, size_t))dlsym(driver, "cuMemAlloc_v2"))(&start, atoll(device));
}
