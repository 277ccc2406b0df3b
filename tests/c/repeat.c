/* Linked with --wrap=main, this runs a program $REPEATS times in one process. It fails if that
 * leaves files open, threads running or artifacts mapped, none of which LeakSanitizer sees. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int __real_main(int argc, char **argv);

static int entries(const char *path) {
  DIR *folder = opendir(path);
  int count = 0;
  while (readdir(folder)) count++;
  closedir(folder);
  return count;
}

static int mapped_artifacts(void) {
  FILE *maps = fopen("/proc/self/maps", "r");
  char line[8192];
  int count = 0;
  while (fgets(line, sizeof line, maps)) count += strstr(line, "memfd:aotload") || strstr(line, ".pt2");
  fclose(maps);
  return count;
}

int __wrap_main(int argc, char **argv) {
  const int files = entries("/proc/self/fd"), threads = entries("/proc/self/task");
  for (int left = atoi(getenv("REPEATS")); left > 0; left--) {
    if (__real_main(argc, argv) != 0) return 1;
  }
  /* A thread that has been joined is listed for a moment longer. */
  for (int tries = 0; tries < 500 && entries("/proc/self/task") > threads; tries++) usleep(10000);
  const int left[] = {entries("/proc/self/fd") - files, entries("/proc/self/task") - threads, mapped_artifacts()};
  fprintf(stderr, "left behind: %d files, %d threads, %d mappings\n", left[0], left[1], left[2]);
  return left[0] || left[1] || left[2];
}
