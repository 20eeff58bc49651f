// The runtime is compiled without sanitizers, and reports the kernels' accesses and ordering to
// them instead. To ThreadSanitizer only barriers order threads, so it sees a race in any schedule.
#pragma once

#include <sanitizer/asan_interface.h>
#include <sanitizer/tsan_interface.h>

#include <cstddef>

#ifdef EMULATE_WITH_ASAN
#define ASAN(...) __VA_ARGS__
#else
#define ASAN(...)
#endif

#ifdef EMULATE_WITH_TSAN
#define TSAN(...) __VA_ARGS__
#else
#define TSAN(...)
#endif

extern "C" {
void __asan_loadN(void* address, long byte_count);
void __tsan_read_range(void* address, long byte_count);
void __tsan_write_range(void* address, long byte_count);
void AnnotateIgnoreWritesBegin(const char* file, int line);
void AnnotateIgnoreWritesEnd(const char* file, int line);
}

namespace emulator {

// Orders what precedes release() before what follows a later acquire().
struct Ordering {
  void release() { TSAN(__tsan_release(this)); }
  void acquire() { TSAN(__tsan_acquire(this)); }
};

inline void report_read(const void* address, size_t byte_count) {
  ASAN(__asan_loadN(const_cast<void*>(address), byte_count));
  TSAN(__tsan_read_range(const_cast<void*>(address), byte_count));
}

inline void report_write(void* address, size_t byte_count) {
  TSAN(__tsan_write_range(address, byte_count));
}

// Hides the runtime's own calls of memcpy and malloc, which ThreadSanitizer intercepts.
struct UntrackedScope {
  UntrackedScope() { TSAN(AnnotateIgnoreWritesBegin(__FILE__, __LINE__)); }
  ~UntrackedScope() { TSAN(AnnotateIgnoreWritesEnd(__FILE__, __LINE__)); }
};

}  // namespace emulator
