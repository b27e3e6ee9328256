// All that the core asks of the operating system.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace outrider {

// How many forks lie between the first process and this one. Cheaper to ask than the process id.
int forks();

// Zeroed memory, or null. A page lies on the NUMA node of the thread that first touches it.
void* map_pages(size_t bytes, bool huge);
void unmap_pages(void* pages, size_t bytes);

// Returns once the word holds another value, if whoever changes it then wakes the sleepers.
void sleep_while(std::atomic<uint32_t>& word, uint32_t value);
void wake_sleepers(std::atomic<uint32_t>& word);

// For the calling thread. Windows moves the threads of a program whose window is hidden to the efficiency cores.
void forbid_throttling();

// 0 if unknown, as on Linux, where machine.py reads the whole topology.
int performance_cores();

// Keeps the calling thread on these processors while it lives. Does nothing if there are none, or the system refuses.
class Confinement {
 public:
  explicit Confinement(std::span<const int> processors);
  ~Confinement();
  Confinement(const Confinement&) = delete;
  Confinement& operator=(const Confinement&) = delete;

 private:
  std::vector<unsigned long> before_;
};

#ifdef __aarch64__
bool has_arm_dot_product();
bool has_arm_matrix_multiply();
#endif

}  // namespace outrider
