// Calls kernels on request, under an emulator: arm_server LIBRARY SHARED_FILE BYTES. See arm.py.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

typedef int64_t i64;
#define EIGHT(x, at) x[at], x[at + 1], x[at + 2], x[at + 3], x[at + 4], x[at + 5], x[at + 6], x[at + 7]
#define TYPES(t) t, t, t, t, t, t, t, t

// AArch64 passes eight doubles in registers of their own, wherever they stand, so this one signature fits every kernel.
typedef i64 Kernel(TYPES(i64), TYPES(i64), TYPES(i64), TYPES(double));

int main(int count, char **words) {
    void *library = dlopen(words[1], RTLD_NOW);
    char *shared = mmap(NULL, atol(words[3]), PROT_READ | PROT_WRITE, MAP_SHARED, open(words[2], O_RDWR), 0);
    if (!library || shared == MAP_FAILED) return 1;
    printf("%ld\n", (i64)shared), fflush(stdout);
    struct { char name[64]; i64 integers[24]; double reals[8]; } call;
    while (fread(&call, sizeof(call), 1, stdin)) {
        Kernel *kernel = (Kernel *)dlsym(library, call.name);
        const i64 result = kernel(EIGHT(call.integers, 0), EIGHT(call.integers, 8), EIGHT(call.integers, 16), EIGHT(call.reals, 0));
        printf("%ld\n", result), fflush(stdout);
    }
}
