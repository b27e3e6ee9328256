#include "system.h"

#ifdef _WIN32
#include <windows.h>

#include <map>
#else
#include <pthread.h>
#include <sys/mman.h>
#endif

#if defined(__linux__)
#include <sched.h>
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>

#include <string>
#endif

namespace outrider {

#ifdef _WIN32
int forks() { return 0; }

// Large pages need a privilege that few accounts have.
void* map_pages(size_t bytes, bool) { return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
void unmap_pages(void* pages, size_t) { VirtualFree(pages, 0, MEM_RELEASE); }

// Here libc++'s atomic waits poll, with naps of milliseconds.
void sleep_while(std::atomic<uint32_t>& word, uint32_t value) {
  while (word.load() == value) WaitOnAddress(&word, &value, sizeof value, INFINITE);
}
void wake_sleepers(std::atomic<uint32_t>& word) { WakeByAddressAll(&word); }

void forbid_throttling() {
  THREAD_POWER_THROTTLING_STATE state{THREAD_POWER_THROTTLING_CURRENT_VERSION, THREAD_POWER_THROTTLING_EXECUTION_SPEED,
                                      0};
  SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, &state, sizeof state);
}
#else
static int fork_count = 0;
[[maybe_unused]] static const int counting_forks = pthread_atfork(nullptr, nullptr, [] { ++fork_count; });

int forks() { return fork_count; }

void* map_pages(size_t bytes, [[maybe_unused]] bool huge) {
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
  madvise(mapped, bytes, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  return mapped;
}

void unmap_pages(void* pages, size_t bytes) { munmap(pages, bytes); }

void sleep_while(std::atomic<uint32_t>& word, uint32_t value) { word.wait(value); }
void wake_sleepers(std::atomic<uint32_t>& word) { word.notify_all(); }

void forbid_throttling() {}
#endif

#ifdef __linux__
constexpr size_t kMaskBytes = 1024;  // for the 8,192 processors that Linux allows

static cpu_set_t* as_set(std::vector<unsigned long>& mask) { return reinterpret_cast<cpu_set_t*>(mask.data()); }

Confinement::Confinement(std::span<const int> processors) {
  if (processors.empty()) return;
  std::vector<unsigned long> wanted(kMaskBytes / sizeof(long)), before = wanted;
  for (int processor : processors) CPU_SET_S(processor, kMaskBytes, as_set(wanted));
  if (sched_getaffinity(0, kMaskBytes, as_set(before)) || sched_setaffinity(0, kMaskBytes, as_set(wanted))) return;
  before_ = std::move(before);
}

Confinement::~Confinement() {
  if (!before_.empty()) sched_setaffinity(0, kMaskBytes, as_set(before_));
}
#else
Confinement::Confinement(std::span<const int>) {}
Confinement::~Confinement() = default;
#endif

#if defined(_WIN32)
int performance_cores() {
  using Entry = SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;
  DWORD bytes = 0;
  GetLogicalProcessorInformationEx(RelationProcessorCore, nullptr, &bytes);
  std::vector<char> entries(bytes);
  const auto entry = [&](size_t at) { return reinterpret_cast<Entry*>(entries.data() + at); };
  if (!GetLogicalProcessorInformationEx(RelationProcessorCore, entry(0), &bytes)) return 0;
  std::map<int, int> cores;  // by their class, of which the highest is the fastest
  for (size_t at = 0; at < bytes; at += entry(at)->Size) ++cores[entry(at)->Processor.EfficiencyClass];
  return cores.empty() ? 0 : cores.rbegin()->second;
}
#elif defined(__APPLE__)
static int system_number(const std::string& name) {
  int value = 0;
  size_t bytes = sizeof value;
  return sysctlbyname(name.c_str(), &value, &bytes, nullptr, 0) ? 0 : value;
}

int performance_cores() {
  int cores = 0;
  for (int index = 0; index < system_number("hw.nperflevels"); ++index) {
    const std::string level = "hw.perflevel" + std::to_string(index);
    char name[64] = {};
    size_t bytes = sizeof name - 1;
    sysctlbyname((level + ".name").c_str(), name, &bytes, nullptr, 0);
    if (index == 0 || name == std::string("Performance")) cores += system_number(level + ".physicalcpu");
  }
  return cores;
}
#else
int performance_cores() { return 0; }
#endif

#if defined(__aarch64__) && defined(__linux__)
bool has_arm_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
bool has_arm_matrix_multiply() { return getauxval(AT_HWCAP2) & 1 << 13; }  // HWCAP2_I8MM, which old headers lack
#elif defined(__aarch64__) && defined(__APPLE__)
bool has_arm_dot_product() { return true; }  // Every Apple processor has it.
bool has_arm_matrix_multiply() { return system_number("hw.optional.arm.FEAT_I8MM"); }
#elif defined(__aarch64__)
bool has_arm_dot_product() { return false; }
bool has_arm_matrix_multiply() { return false; }
#endif

}  // namespace outrider
