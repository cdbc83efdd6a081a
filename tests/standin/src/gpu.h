// Memory accounting for each GPU and process, shared by the CUDA and NVML stand-ins.
#pragma once
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

using Lock = std::lock_guard<std::mutex>;
constexpr size_t MiB = 1 << 20;
constexpr size_t GRANULE = 2 * MiB;
constexpr int CUDA_DRIVER_VERSION = 13000;

inline size_t round_up(size_t n) { return (n + GRANULE - 1) / GRANULE * GRANULE; }

inline std::string get_setting(const char* name, const char* fallback) {
  const char* value = getenv(name);
  return value ? value : fallback;
}

inline std::vector<std::string> split(const std::string& text) {
  std::vector<std::string> items;
  std::istringstream in(text);
  for (std::string item; std::getline(in, item, ',');) items.push_back(item);
  return items;
}

// Per-GPU settings are comma-separated; the last value repeats for the remaining GPUs.
inline std::string get_gpu_setting(const char* name, int gpu, const char* fallback) {
  auto items = split(get_setting(name, fallback));
  return items.empty() ? fallback : items[std::min<size_t>(gpu, items.size() - 1)];
}

// "512", "300M", "1.5G": binary units.
inline size_t get_gpu_size_setting(const char* name, int gpu, const char* fallback) {
  std::string text = get_gpu_setting(name, gpu, fallback);
  char* unit;
  double number = strtod(text.c_str(), &unit);
  size_t power = std::string("BKMGT").find(*unit ? toupper(*unit) : 'B');
  if (unit == text.c_str() || number < 0 || power == std::string::npos) {
    fprintf(stderr, "stand-in GPU: %s: '%s' is not a size\n", name, text.c_str());
    _Exit(2);
  }
  return number * (1ull << 10 * power);
}

// With STANDIN_SHARED, processes that name the same file see each other's usage.
struct ProcessUsage { pid_t pid; int gpu; size_t bytes; };
constexpr int MAX_SHARED_ENTRIES = 256;

inline ProcessUsage* get_shared_table() {
  static ProcessUsage* table = [] {
    int file = open(get_setting("STANDIN_SHARED", "").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    size_t size = MAX_SHARED_ENTRIES * sizeof(ProcessUsage);
    if (file < 0 || ftruncate(file, size)) return (ProcessUsage*)nullptr;
    return (ProcessUsage*)mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }();
  return table;
}

struct Gpu {
  const int index;  // NVML numbering: unaffected by CUDA_VISIBLE_DEVICES
  const std::string name = get_gpu_setting("STANDIN_NAME", index, "Stand-in GPU");
  const size_t total = get_gpu_size_setting("STANDIN_MEMORY", index, "16G");  // as CUDA reports it
  const size_t driver_reserved = get_gpu_size_setting("STANDIN_DRIVER_RESERVED", index, "448M");  // only in NVML's total
  const size_t other = get_gpu_size_setting("STANDIN_OTHER", index, "0");
  const size_t graphics = get_gpu_size_setting("STANDIN_GRAPHICS", index, "0");
  const size_t context = get_gpu_size_setting("STANDIN_CONTEXT", index, "300M");
  const size_t refuse_beyond = get_gpu_size_setting("STANDIN_REFUSE_BEYOND", index, "1024T");
  const size_t spill = get_gpu_size_setting("STANDIN_SPILL", index, "0");
  bool has_context = false;
  size_t allocated = 0;
  ProcessUsage* own_usage = nullptr;
  std::mutex mutex;

  explicit Gpu(int index) : index(index) {}
  size_t get_own_bytes() const { return allocated + (has_context ? context : 0); }
  std::vector<ProcessUsage> get_other_processes() const {
    std::vector<ProcessUsage> found;
    for (ProcessUsage* entry = get_shared_table(); entry && entry < get_shared_table() + MAX_SHARED_ENTRIES; entry++)
      if (entry != own_usage && entry->pid && entry->gpu == index && !kill(entry->pid, 0)) found.push_back(*entry);
    return found;
  }
  std::string uuid() const {
    char digits[40];
    snprintf(digits, sizeof digits, "00000000-0000-0000-0000-%012x", index + 1);
    return digits;
  }
  size_t available(size_t extra_bytes = 0) const {
    size_t used = get_own_bytes() + other + graphics;
    for (auto& entry : get_other_processes()) used += entry.bytes;
    return total + extra_bytes - std::min(total + extra_bytes, used);
  }
  void publish() {
    for (ProcessUsage* entry = get_shared_table(); entry && !own_usage && entry < get_shared_table() + MAX_SHARED_ENTRIES; entry++)
      if (__sync_bool_compare_and_swap(&entry->pid, 0, getpid())) own_usage = entry, entry->gpu = index;
    if (own_usage) own_usage->bytes = get_own_bytes();
  }

  bool create_context() {
    Lock lock(mutex);
    if (!has_context && context <= available()) has_context = true, publish();
    return has_context;
  }
  bool reserve(size_t bytes) {
    Lock lock(mutex);
    if (bytes > available(spill) || allocated + bytes > refuse_beyond) return false;
    allocated += bytes;
    publish();
    return true;
  }
  void unreserve(size_t bytes) {
    Lock lock(mutex);
    allocated -= bytes;
    publish();
  }
};

// Never destroyed: PyTorch still frees memory while the process exits.
inline std::vector<Gpu*>& get_gpus() {
  static auto& all = *[] {
    auto* created = new std::vector<Gpu*>;
    for (int i = 0; i < atoi(get_setting("STANDIN_GPUS", "1").c_str()); i++) created->push_back(new Gpu(i));
    return created;
  }();
  return all;
}
