// A CPU's two ceilings, measured apart from the engine: memory reads in GB/s, and int8 products in GMAC/s.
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

// Twelve independent sums hide the instruction's latency. They are named one by one to keep them in registers.
#define SUMS 12
#define EACH(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11)
#define DECLARE(i) vector sum##i = {i};
#define STEP(i) DOT(sum##i, a, b);
#define KEEP(i) sink = sum##i[0];

static double int8_gmacs(void) {
    const long rounds = 50000000;
    double start = omp_get_wtime();
#pragma omp parallel
    {
        vector a = {sink + 1}, b = {sink + 3};
        EACH(DECLARE)
        for (long round = 0; round < rounds; round++) { EACH(STEP) }
        EACH(KEEP)
    }
    return (double)SUMS * rounds * sizeof(vector) * omp_get_max_threads() / (omp_get_wtime() - start) / 1e9;
}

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

    double gbs = 0, gmacs = 0;
    for (int repeat = 0; repeat < 3; repeat++) {
        for (int streams = 1; streams <= 8; streams *= 2)
            gbs = fmax(gbs, read_gbs(data, bytes / sizeof(line), streams));
        gmacs = fmax(gmacs, int8_gmacs());
    }
    printf("{\"read_gbs\": %.1f, \"int8_gmacs\": %.0f, \"threads\": %d}\n", gbs, gmacs, omp_get_max_threads());
}
