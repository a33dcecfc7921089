// What the shared kernels need from NVIDIA's GPUs, written with clang's builtins and no CUDA header.

// Without the minimum of one block, ptxas spills a few registers to fit in another.
#define KERNEL extern "C" __attribute__((global, launch_bounds(256, 1)))
#define DEVICE __attribute__((device, always_inline)) inline
#define GLOBAL __attribute__((address_space(1)))
#define SHARED(Type, name) __attribute__((shared)) Type name

enum { WAVE = 32 };

DEVICE u32 thread_index() { return __nvvm_read_ptx_sreg_tid_x(); }
DEVICE u32 block_index() { return __nvvm_read_ptx_sreg_ctaid_x(); }
DEVICE u32 block_count() { return __nvvm_read_ptx_sreg_nctaid_x(); }
DEVICE void sync_threads() { __syncthreads(); }

DEVICE u32 shuffle_xor(u32 value, u32 mask) {
    return __nvvm_shfl_sync_bfly_i32(0xffffffffu, value, mask, WAVE - 1);
}

DEVICE float divide(float a, float b) { return __nvvm_div_rn_f(a, b); }
DEVICE float square_root(float a) { return __nvvm_sqrt_rn_f(a); }
DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float round_even(float a) { return __builtin_rintf(a); }

DEVICE float half_to_float(u32 bits) {
    return (float)__builtin_bit_cast(_Float16, (unsigned short)bits);
}

DEVICE u32 float_to_half(float a) { return __builtin_bit_cast(unsigned short, (_Float16)a); }

DEVICE int dot4(u32 a, u32 b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

#if __CUDA_ARCH__ >= 800
#define MATRIX_UNITS

DEVICE u32 pack_bf16(float low, float high) {
    u32 pair;
    // The first source goes to the upper half.
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE void mma(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

DEVICE void mma(int (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif
