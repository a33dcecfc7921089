// What the shared kernels need from an AMD GPU. It uses only clang's builtins, so that it compiles
// with hiprtc and with plain clang. The host passes WAVE_SIZE, which follows from the architecture.

#define KERNEL extern "C" __attribute__((global, amdgpu_flat_work_group_size(256, 256)))
#define DEVICE __attribute__((device, always_inline)) inline
#define GLOBAL __attribute__((address_space(1)))
#ifndef SHARED
#define SHARED(Type, name) __attribute__((shared)) Type name
#endif

enum { WAVE = WAVE_SIZE };

DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
// AMD counts a grid in threads.
DEVICE u32 block_count() { return __builtin_amdgcn_grid_size_x() / 256; }

// The barrier instruction alone does not order memory.
DEVICE void sync_threads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// The instruction addresses lanes in bytes.
DEVICE u32 shuffle_xor(u32 value, u32 mask) {
    return __builtin_amdgcn_ds_bpermute(((thread_index() % WAVE) ^ mask) * 4, value);
}

// Correctly rounded under -fhip-fp32-correctly-rounded-divide-sqrt.
DEVICE float divide(float a, float b) { return a / b; }
DEVICE float square_root(float a) { return __builtin_sqrtf(a); }

DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float round_even(float a) { return __builtin_rintf(a); }

DEVICE float half_to_float(u32 bits) { return __builtin_bit_cast(_Float16, (unsigned short)bits); }

DEVICE u32 float_to_half(float a) {
    // Keeps the compiler from merging this with a multiplication into one mixed-precision
    // instruction, which need not round as the two steps do.
    asm("" : "+v"(a));
    return __builtin_bit_cast(unsigned short, (_Float16)a);
}

DEVICE int dot4(u32 a, u32 b, int sum) {
#if __has_builtin(__builtin_amdgcn_sudot4)
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#elif __has_builtin(__builtin_amdgcn_sdot4)
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
    u32 total = sum;
    for (int shift = 0; shift < 32; shift += 8) {
        total += (signed char)(a >> shift) * (signed char)(b >> shift);
    }
    return total;
#endif
}
