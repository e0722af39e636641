// Which instruction sets this processor has. The names are those of library.py.
#pragma once

#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tljax {

inline bool can_run(std::string_view name) {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq");
  if (name == "avx2") return avx2;
  if (name == "avx512") return avx512;
  if (name == "avx512vnni") return avx512 && __builtin_cpu_supports("avx512vnni");
  // Clang before 18 has no name for this bit.
  unsigned eax, ebx, ecx, edx;
  if (name == "avxvnni") return avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
#elif defined(__aarch64__) && defined(__APPLE__)
  const auto has = [](const char* feature) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value;
  };
  if (name == "neondot") return true;  // From the M1 on.
  if (name == "neoni8mm") return has("hw.optional.arm.FEAT_I8MM");
#elif defined(__aarch64__) && defined(__linux__)
  // HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack.
  const bool dot = getauxval(AT_HWCAP) >> 20 & 1;
  if (name == "neondot") return dot;
  if (name == "neoni8mm") return dot && getauxval(AT_HWCAP2) >> 13 & 1;
#endif
  return name == "portable";
}

}  // namespace tljax
