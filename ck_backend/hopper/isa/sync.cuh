// Barriers and asynchronous copies.
#pragma once

#include <cstdint>

#include "params.h"

namespace te_rocm::hopper {

inline constexpr uint32_t kWholeWarp = 0xFFFFFFFF;

__device__ inline int lane() { return threadIdx.x % 32; }

// Tells the compiler that all lanes have the same value, which can then go to a uniform register.
template <typename Word>
__device__ Word uniform(Word value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

__device__ inline int warp_index() { return uniform<int>(threadIdx.x / 32); }

// True in one lane of the warp, in a way that lets the compiler keep to uniform registers.
__device__ inline bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

// Keeps the compiler from working out ahead of a loop all that follows from this value, which it
// would then have to spill.
template <typename Word>
__device__ Word opaque(Word value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename Layout>
__device__ Layout& shared_memory() {
  static_assert(sizeof(Layout) <= kSharedBytes);
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<Layout*>(bytes);
}

// Makes this thread's stores to shared memory visible to the copy engine and the matrix units.
__device__ inline void publish_to_async_units() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A kernel starts while the one before it ends, and must call this before it touches global memory.
__device__ inline void await_earlier_kernels() {
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
}

__device__ inline int load_acquiring(const int32_t* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Adds one. Whoever acquires the result sees all that this thread has written or waited for.
__device__ inline void count_releasing(int32_t* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

template <int kRegisters>
__device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_for_warp(bool condition = true) {
    __syncwarp();
    if (condition & (lane() == 0)) arrive();
  }

  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Until phase number `phase` has completed.
  __device__ void wait(uint32_t phase) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n"
        "}" ::"r"(address()),
        "r"(phase % 2)
        : "memory");
  }

  __device__ bool has_passed(uint32_t phase) const {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; "
        "selp.u32 %0, 1, 0, done; }"
        : "=r"(passed)
        : "r"(address()), "r"(phase % 2)
        : "memory");
    return passed;
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// A ring of buffers between the loading warp and the consumer warps. Both count the loads that
// have gone through it.
template <typename Buffer, int kStages>
struct Channel {
  struct Signals {
    Barrier filled[kStages], emptied[kStages];

    __device__ void init(int consumer_warps) {
      for (int stage = 0; stage < kStages; ++stage) {
        filled[stage].init(1);
        emptied[stage].init(consumer_warps);
      }
    }
  };

  Buffer* buffers;
  Signals& signals;

  __device__ Buffer& operator[](uint32_t load) const { return buffers[load % kStages]; }
  __device__ Barrier& filled(uint32_t load) const { return signals.filled[load % kStages]; }

  // Once the buffer is free, one lane calls copy(buffer, barrier) to start `bytes` of copies.
  template <typename Copy>
  __device__ void fill(uint32_t load, uint32_t bytes, Copy copy) const {
    fill_through(filled(load), load, bytes, copy);
  }

  template <typename Copy>
  __device__ void fill_through(Barrier& done, uint32_t load, uint32_t bytes, Copy copy) const {
    signals.emptied[load % kStages].wait(load / kStages + 1);
    if (is_elected()) {
      done.arrive_expecting(bytes);
      copy(buffers[load % kStages], done);
    }
  }

  // Like fill(), for copies that several lanes start once it has returned their barrier.
  __device__ Barrier& expect(uint32_t load, uint32_t bytes) const {
    fill(load, bytes, [](Buffer&, Barrier&) {});
    __syncwarp();
    return filled(load);
  }

  // Wakes the consumers with nothing.
  __device__ void close(uint32_t load) const {
    fill(load, 0, [](Buffer&, Barrier&) {});
  }

  // `never` is false, and ties the wait to whatever computed it.
  __device__ void wait(uint32_t load, bool never = false) const {
    filled(load).wait(load / kStages + never);
  }
  __device__ void release(uint32_t load) const { release_if(true, load); }
  __device__ void release_if(bool condition, uint32_t load) const {
    signals.emptied[load % kStages].arrive_for_warp(condition);
  }
};

__device__ inline void sync_warpgroup(int consumer) {
  constexpr int kAfterTurns = 4;  // Barriers 1 to 3 are those of Turns.
  asm volatile("bar.sync %0, %1;" ::"r"(kAfterTurns + consumer), "n"(kWarpgroupThreads) : "memory");
}

// Consumer warpgroups take turns at starting their products, so that one's softmax runs while
// another's products do.
template <int kWarpgroups, bool kAreTaken = true>
class Turns {
 public:
  __device__ explicit Turns(int consumer) : consumer_(consumer) {
    if (consumer == kWarpgroups - 1) pass();
  }

  __device__ void wait() const {
    if constexpr (!kAreTaken) return;
    asm volatile("bar.sync %0, %1;" ::"r"(1 + consumer_), "n"(2 * kWarpgroupThreads) : "memory");
  }

  __device__ void pass() const {
    if constexpr (!kAreTaken) return;
    const int next = consumer_ == kWarpgroups - 1 ? 0 : consumer_ + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * kWarpgroupThreads) : "memory");
  }

 private:
  int consumer_;
};

__device__ inline void copy_bytes(void* target, const void* source, uint32_t bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(done.address())
      : "memory");
}

// Adds floats in shared memory to those in global memory.
__device__ inline void add_floats(void* target, const void* source, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(target),
      "r"(shared_address(source)), "r"(bytes)
      : "memory");
}

// Until the copy engine has read the sources of this warp's add_floats().
__device__ inline void await_staged_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

// Until it has also added them.
__device__ inline void await_staged_additions() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

__device__ inline void copy_box(void* target, const TensorMap& map, const int (&corner)[4],
                                Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(target)),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(done.address())
      : "memory");
}

__device__ inline void copy_box(void* target, const TensorMap& map, const int (&corner)[5],
                                Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(target)),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(corner[4]),
      "r"(done.address())
      : "memory");
}

}  // namespace te_rocm::hopper
