// States of the host's process that must not make aotload end it, and that it must leave as they were.
#include <fenv.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

CASE(a_failed_check_inside_the_callers_openmp_region_is_an_error) {
#pragma omp parallel num_threads(2)
  {
    const aotload::Model model(demo, {{"threads", "1"}});
    const auto right = logits_of(model);
    REFUSED(FAILED, "index out of bounds", logits_of(model, 1 << 20));
    EXPECT(logits_of(model) == right);
  }
}

CASE(floating_point_traps_and_rounding_stay_the_callers) {
  const auto usual = logits_of(aotload::Model(demo));
  const int traps = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW;
  feenableexcept(traps);
  fesetround(FE_UPWARD);
  EXPECT(logits_of(aotload::Model(demo)) == usual);
  EXPECT(fegetexcept() == traps && fegetround() == FE_UPWARD);
}

CASE(a_limit_on_the_size_of_files_is_an_error) {
  const rlimit limit{4096, 4096};
  EXPECT(setrlimit(RLIMIT_FSIZE, &limit) == 0);
  try {
    aotload::Model{demo};
    EXPECT(!"it was accepted");
  } catch (const aotload::Error &error) {
    EXPECT(std::string(error.what()).find("ulimit -f") != std::string::npos);
  }
}

CASE(a_thread_is_not_cancelled_inside_a_call) {
  static bool has_returned;
  const auto work = [](void *) -> void * {
    pthread_cancel(pthread_self());
    has_returned = logits_of(aotload::Model(demo)).size() == 3 * 768;
    return nullptr;
  };
  pthread_t thread;
  EXPECT(pthread_create(&thread, nullptr, work, nullptr) == 0 && pthread_join(thread, nullptr) == 0);
  EXPECT(has_returned);
}

CASE(a_forked_child_uses_its_parents_model) {
  const aotload::Model model(demo);
  const auto usual = logits_of(model);
  const pid_t child = fork();
  if (child == 0) _exit(logits_of(model) != usual);
  int status = -1;
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

CASE(a_global_model_is_freed_after_main) {
  static aotload::Engine engine(demo);
  static const aotload::Model model(demo);
  EXPECT(engine.generate("Once upon a time", greedy()).at("text") == ", a curious fox");
  EXPECT(logits_of(model).size() == 3 * 768);
}
