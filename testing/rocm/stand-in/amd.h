// Included before the source that hiprtc is given: AMD's builtins, modelled on the host.
#include "machine.h"

namespace stand_in {

static Machine machine;

template <class Arguments>
Arguments parameter_of(void (*)(Arguments));

template <auto kernel>
constexpr Entry entry(unsigned wave) {
    using Arguments = decltype(parameter_of(kernel));
    static_assert(alignof(Arguments) <= 8);
    auto run = [](const void* arguments) { kernel(*static_cast<const Arguments*>(arguments)); };
    return {run, sizeof(Arguments), wave, &machine};
}

inline int dot4(bool a_signed, unsigned a, bool b_signed, unsigned b, unsigned sum, bool clamp) {
    if (clamp) __builtin_trap();
    auto widen = [](bool is_signed, unsigned char byte) { return is_signed ? (signed char)byte : +byte; };
    for (int shift = 0; shift < 32; shift += 8) {
        sum += widen(a_signed, a >> shift) * widen(b_signed, b >> shift);
    }
    return sum;
}

}  // namespace stand_in

// Forced inlining only slows the compiler here, and AddressSanitizer ignores other address spaces.
#define always_inline
#define address_space(number)
#define amdgpu_flat_work_group_size(least, most)

// On the heap, so that each block's starts out poisoned and ends at a red zone.
#define SHARED(Type, name) Type& name = *(Type*)stand_in::machine.shared(sizeof(Type), alignof(Type))

#define __builtin_amdgcn_workitem_id_x() stand_in::machine.thread
#define __builtin_amdgcn_workgroup_id_x() stand_in::machine.block
#define __builtin_amdgcn_grid_size_x() stand_in::machine.grid_threads
#define __builtin_amdgcn_fence(order, scope) __atomic_signal_fence(order)
#define __builtin_amdgcn_s_barrier() stand_in::machine.barrier()
#define __builtin_amdgcn_ds_bpermute(byte, value) (int)stand_in::machine.read_lane((byte) / 4, value)

// The library defines `HAS_NAME` for the builtins that only some architectures have.
#undef __has_builtin
#define __has_builtin(name) HAS_##name
#if HAS___builtin_amdgcn_sdot4
#define __builtin_amdgcn_sdot4(a, b, sum, clamp) stand_in::dot4(true, a, true, b, sum, clamp)
#endif
#if HAS___builtin_amdgcn_sudot4
#define __builtin_amdgcn_sudot4 stand_in::dot4
#endif
