// bcryptprimitives.dll for Wine 8, which lacks it. Every library written in Rust imports this one function from it.
#include <windows.h>

BOOLEAN NTAPI SystemFunction036(PVOID, ULONG);  // RtlGenRandom

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) { return SystemFunction036(data, (ULONG)size); }
