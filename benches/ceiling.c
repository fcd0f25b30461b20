// A CPU's ceilings, measured apart from the engine: memory reads in GB/s, and int8, float and BF16 products in GMAC/s.
// x86-64 with AVX2 or later. Prints one JSON line; OMP_NUM_THREADS sets the threads.
//
//     cc -O2 -march=native -fopenmp ceiling.c -lm
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// A cache line, as whole registers. A compiler would pass a vector wider than those through the stack.
#ifdef __AVX512F__
typedef __m512i word;
#else
typedef __m256i word;
#endif
#define WORDS (64 / sizeof(word))
typedef struct { word words[WORDS]; } line;

// Results end here, so that the compiler cannot drop the work behind them.
static volatile long long sink;

// Each thread reads its share as several interleaved streams, which some prefetchers need to reach full speed.
static double read_gbs(const line *data, size_t lines, int streams) {
    double start = omp_get_wtime();
#pragma omp parallel
    {
        size_t share = lines / omp_get_num_threads(), run = share / streams;
        const line *mine = data + share * omp_get_thread_num();
        word sum = {0};
        for (size_t i = 0; i < run; i++)
            for (int s = 0; s < streams; s++)
                for (size_t w = 0; w < WORDS; w++) sum ^= mine[s * run + i].words[w];
        sink = sum[0] ^ sum[3];
    }
    return lines * sizeof(line) / (omp_get_wtime() - start) / 1e9;
}

// The machine's widest int8 multiply-add, in a form that the compiler cannot hoist out of a loop.
#if defined(__AVX512VNNI__)
typedef __m512i vector;
#define DOT(sum, a, b) __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(__AVXVNNI__)
typedef __m256i vector;
#define DOT(sum, a, b) __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#elif defined(__AVX512BW__)
typedef __m512i vector;
#define DOT(sum, a, b) \
    __asm__ volatile("vpmaddubsw %2, %1, %%zmm15; vpaddw %%zmm15, %0, %0" : "+v"(sum) : "v"(a), "v"(b) : "xmm15")
#else
typedef __m256i vector;
#define DOT(sum, a, b) \
    __asm__ volatile("vpmaddubsw %2, %1, %%ymm15; vpaddw %%ymm15, %0, %0" : "+x"(sum) : "x"(a), "x"(b) : "xmm15")
#endif

#define FMA(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define DOT_BF16(sum, a, b) __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))

// Twelve independent sums hide the instruction's latency. They are named one by one to keep them in registers.
#define SUMS 12
#define EACH(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11)
#define DECLARE(i) vector sum##i = {0};
#define STEP_INT8(i) DOT(sum##i, a, b);
#define STEP_FLOAT(i) FMA(sum##i, a, b);
#define STEP_BF16(i) DOT_BF16(sum##i, a, b);
#define KEEP(i) sink = sum##i[0];

// Defines a function that times `step`, whose factors are of `type`. They are zero, which no unit takes longer for.
#define RATE(name, step, type)                                                                \
    static double name(void) {                                                                \
        const long rounds = 50000000;                                                         \
        double start = omp_get_wtime();                                                       \
        _Pragma("omp parallel") {                                                             \
            vector a = {0}, b = {0};                                                          \
            EACH(DECLARE)                                                                     \
            for (long round = 0; round < rounds; round++) { EACH(step) }                      \
            EACH(KEEP)                                                                        \
        }                                                                                     \
        double products = (double)SUMS * rounds * (sizeof(vector) / sizeof(type));            \
        return products * omp_get_max_threads() / (omp_get_wtime() - start) / 1e9;            \
    }

RATE(int8_gmacs, STEP_INT8, char)
RATE(float_gmacs, STEP_FLOAT, float)
#ifdef __AVX512BF16__
RATE(bf16_gmacs, STEP_BF16, short)
#endif

int main(void) {
    const size_t bytes = (size_t)2 << 30, huge_page = 2 << 20;  // far more than any cache holds
    line *data = aligned_alloc(huge_page, bytes);
    if (!data) {
        perror("cannot allocate 2 GiB");
        return 1;
    }
#ifdef MADV_HUGEPAGE
    madvise(data, bytes, MADV_HUGEPAGE);
#endif
    memset(data, 1, bytes);

    double gbs = 0, gmacs = 0, floats = 0, pairs = 0;
    for (int repeat = 0; repeat < 3; repeat++) {
        for (int streams = 1; streams <= 8; streams *= 2)
            gbs = fmax(gbs, read_gbs(data, bytes / sizeof(line), streams));
        gmacs = fmax(gmacs, int8_gmacs());
        floats = fmax(floats, float_gmacs());
#ifdef __AVX512BF16__
        pairs = fmax(pairs, bf16_gmacs());
#endif
    }
    printf("{\"read_gbs\": %.1f, \"int8_gmacs\": %.0f, \"float_gmacs\": %.0f, \"bf16_gmacs\": %.0f, \"threads\": %d}\n",
           gbs, gmacs, floats, fmax(pairs, floats), omp_get_max_threads());
}
