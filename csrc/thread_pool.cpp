#include "thread_pool.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <system_error>

#include "require.h"
#include "system.h"

namespace outrider {
namespace {

// Long enough to bridge the Python between two passes, short enough that an idle engine uses no processor.
constexpr std::chrono::microseconds kSpinTime{1500};
constexpr int kSpinsPerCheck = 512;
constexpr int kMostClaimed = 8;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

int64_t tasks_left(uint64_t cursor) { return static_cast<int64_t>(cursor >> 32) - static_cast<uint32_t>(cursor); }

}  // namespace

ThreadPool::ThreadPool(int threads, std::vector<Node> nodes) : threads_(threads), nodes_(std::move(nodes)) {
  require(threads >= 1 && threads <= kMostThreads, "the thread count must be between 1 and 1024");
  if (nodes_.empty()) nodes_.push_back({0, threads, {}});
  int listed = 0;
  for (const Node& node : nodes_) {
    require(node.first == listed && node.end > node.first, "the nodes must list the threads in order");
    listed = node.end;
  }
  require(listed == threads, "the nodes do not add up to the thread count");
  shares_ = std::make_unique<Share[]>(threads);
  start();
}

ThreadPool::~ThreadPool() {
  if (forks() == forks_) {
    stop();
  } else {
    (void)workers_.release();
  }
}

void ThreadPool::start() {
  (void)workers_.release();  // A forked child has the handles but not the threads, so it can neither join nor free.
  workers_ = std::make_unique<std::vector<std::thread>>();
  forks_ = forks();
  sleepers_.store(0);
  try {
    for (const Node& node : nodes_) {
      for (int thread = std::max(node.first, 1); thread < node.end; ++thread) {
        workers_->emplace_back([this, thread, &node] { work(thread, node); });
      }
    }
  } catch (const std::system_error&) {
    // The system allows no more. The threads that exist take the missing ones' shares.
  }
}

void ThreadPool::stop() {
  stopping_.store(true);
  epoch_.fetch_add(1);
  wake_sleepers(epoch_);
  for (std::thread& worker : *workers_) worker.join();
}

void ThreadPool::launch(int count, const void* body, Call call) {
  if (forks() != forks_) start();
  body_ = body;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  // The bits come first: a worker that is late for the last job may empty a share as soon as it is filled.
  for (int base = 0; base < threads_; base += kWordBits) {
    uint64_t open = 0;
    for (int thread = base; thread < std::min(base + kWordBits, threads_); ++thread) {
      open |= uint64_t(share_start(count, thread) < share_start(count, thread + 1)) << (thread - base);
    }
    open_[base / kWordBits].store(open, std::memory_order_relaxed);
  }
  for (int thread = 0; thread < threads_; ++thread) {
    const uint64_t first = share_start(count, thread), end = share_start(count, thread + 1);
    if (first < end) shares_[thread].cursor.store(end << 32 | first, std::memory_order_release);
  }
  epoch_.fetch_add(1);
  if (sleepers_.load() > 0) wake_sleepers(epoch_);
  drain(0, nodes_[0]);
  for (unsigned spins = 1; unfinished_.load(std::memory_order_acquire) != 0; ++spins) {
    spins % kSpinsPerCheck ? relax() : std::this_thread::yield();
  }
}

int ThreadPool::take(int share, int thread) {
  std::atomic<uint64_t>& cursor = shares_[share].cursor;
  int done = 0;
  for (int64_t left; (left = tasks_left(cursor.load(std::memory_order_relaxed))) > 0;) {
    // A claim waits for all earlier writes, so claims start large. They shrink, so that the threads end together.
    const int64_t wanted = std::clamp<int64_t>(left / 4, 1, kMostClaimed);
    const uint64_t claim = cursor.fetch_add(wanted, std::memory_order_acquire);
    if ((left = tasks_left(claim)) <= 0) break;
    const bool last = left <= wanted;
    // The job cannot end before these tasks do, so this never touches the next one's bits.
    if (last) open_[share / kWordBits].fetch_and(~(uint64_t{1} << share % kWordBits), std::memory_order_relaxed);
    const int first = static_cast<int>(static_cast<uint32_t>(claim));
    for (int i = 0; i < std::min(wanted, left); ++i, ++done) call_(body_, first + i, thread);
    if (last) break;
  }
  return done;
}

int ThreadPool::help(int first, int end, int thread) {
  int done = 0;
  for (int base = first / kWordBits * kWordBits; base < end; base += kWordBits) {
    uint64_t open = ~uint64_t{0} << std::max(first - base, 0) & ~uint64_t{0} >> std::max(base + kWordBits - end, 0);
    while (open &= open_[base / kWordBits].load(std::memory_order_relaxed)) {
      // Each helper chooses differently, or they would go from share to share in a crowd.
      uint64_t later = open;
      for (int skip = thread % std::popcount(open); skip > 0; --skip) later &= later - 1;
      const int bit = std::countr_zero(later);
      open &= ~(uint64_t{1} << bit);  // Whoever should clear the shared bit may have lost its core.
      done += take(base + bit, thread);
    }
  }
  return done;
}

void ThreadPool::drain(int thread, const Node& node) {
  int done = take(thread, thread);
  done += help(node.first, node.end, thread);
  if (nodes_.size() > 1) done += help(0, threads_, thread);
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::work(int thread, const Node& node) {
  using Clock = std::chrono::steady_clock;
  const Confinement confined(node.processors);
  forbid_throttling();
  uint32_t seen = 0;
  while (true) {
    Clock::time_point idle_since{};
    for (unsigned spins = 1; epoch_.load(std::memory_order_acquire) == seen; ++spins) {
      relax();
      if (spins % kSpinsPerCheck) continue;
      std::this_thread::yield();
      if (spins == kSpinsPerCheck) idle_since = Clock::now();
      if (Clock::now() - idle_since < kSpinTime) continue;
      sleepers_.fetch_add(1);
      sleep_while(epoch_, seen);
      sleepers_.fetch_sub(1);
    }
    seen = epoch_.load();
    if (stopping_.load()) return;
    drain(thread, node);
  }
}

}  // namespace outrider
