// The stream-ordered pool behind PyTorch's cudaMallocAsync backend. Each block is an allocation of its own, and what
// is freed stays reserved by the pool until it is trimmed.
#include <driver_types.h>

#include <map>

#include "gpu.h"

extern "C" int cudaMalloc(void**, size_t), cudaFree(void*), cudaGetDevice(int*), cudaGetLastError();

namespace {
struct Pool {
  size_t used = 0, used_high = 0, reserved = 0, reserved_high = 0;
  std::multimap<size_t, void*> spare;
};
struct Loan { Pool* pool; size_t size; };

std::mutex mutex;
auto& pools = *new std::map<int, Pool>;
auto& loans = *new std::map<void*, Loan>;

void trim(Pool& pool) {
  for (auto [size, pointer] : pool.spare) cudaFree(pointer), pool.reserved -= size;
  pool.spare.clear();
}
}  // namespace

extern "C" {
int cudaDeviceGetDefaultMemPool(Pool** pool, int device) {
  Lock lock(mutex);
  *pool = &pools[device];
  return 0;
}
int cudaMallocAsync(void** pointer, size_t size) {
  int device;
  cudaGetDevice(&device);
  Lock lock(mutex);
  Pool& pool = pools[device];
  if (auto spare = pool.spare.extract(round_up(size))) {
    *pointer = spare.mapped();
  } else {
    if (cudaMalloc(pointer, size)) {
      cudaGetLastError(), trim(pool);
      if (int error = cudaMalloc(pointer, size)) return error;
    }
    pool.reserved_high = std::max(pool.reserved_high, pool.reserved += round_up(size));
  }
  pool.used_high = std::max(pool.used_high, pool.used += size);
  loans[*pointer] = {&pool, size};
  return 0;
}
int cudaFreeAsync(void* pointer) {
  Lock lock(mutex);
  auto [pool, size] = loans.extract(pointer).mapped();
  pool->used -= size;
  pool->spare.emplace(round_up(size), pointer);
  return 0;
}
int cudaMemPoolTrimTo(Pool* pool) {
  Lock lock(mutex);
  trim(*pool);
  return 0;
}
int cudaMemPoolGetAttribute(Pool* pool, int which, size_t* value) {
  Lock lock(mutex);
  switch (which) {
    case cudaMemPoolAttrUsedMemCurrent: *value = pool->used; return 0;
    case cudaMemPoolAttrUsedMemHigh: *value = pool->used_high; return 0;
    case cudaMemPoolAttrReservedMemCurrent: *value = pool->reserved; return 0;
    case cudaMemPoolAttrReservedMemHigh: *value = pool->reserved_high; return 0;
    default: return cudaErrorNotSupported;
  }
}
int cudaMemPoolSetAttribute(Pool* pool, int which) {
  Lock lock(mutex);
  if (which == cudaMemPoolAttrUsedMemHigh) pool->used_high = pool->used;
  if (which == cudaMemPoolAttrReservedMemHigh) pool->reserved_high = pool->reserved;
  return 0;
}
int cudaDeviceGetGraphMemAttribute(int, int, size_t* value) { *value = 0; return 0; }
int cudaDeviceSetGraphMemAttribute() { return 0; }
}
