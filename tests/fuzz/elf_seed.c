// A small library with what the ELF reader looks for: an import, and a call into a static runtime.
int cuInit(unsigned flags);

void libcudart_static_first(void) {}
void __cudaRegisterFatBinary(void) {}
void __cudaGetKernel(void) {}
__attribute__((visibility("hidden"))) int cudaFree(void* block) { return block != 0; }
void libcudart_static_last(void) {}

__attribute__((visibility("default"))) int nvSeed(void) { return cudaFree(0) + cuInit(0); }
