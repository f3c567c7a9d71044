// Runs launches that arrive on standard input: the program around a sanitized kernel.
//
// In, as 64-bit numbers: blocks, threads, shared bytes and order; then for each parameter its
// value and a size, followed for a pointer by that many bytes. Then how many further arrays there
// are, and for each a parameter, which of its words is the array's address, a size and the bytes.
// Out: the parameters' bytes, after the launch.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "scheduler.h"

constexpr int MAX_PARAMETERS = 64, ALIGNMENT = 16;

int main() {
  const int count = strlen(signature());
  puts(signature());
  long long shape[4];
  while (fflush(stdout) == 0 && fread(shape, sizeof shape, 1, stdin) == 1) {
    struct {
      long long value, size;
    } arguments[MAX_PARAMETERS];
    char* allocations[MAX_PARAMETERS] = {};
    void* parameters[MAX_PARAMETERS];
    for (int k = 0; k < count; ++k) {
      auto& argument = arguments[k];
      if (fread(&argument, sizeof argument, 1, stdin) != 1) return 2;
      parameters[k] = &argument.value;
      if (!argument.size) continue;
      // The copy is as misaligned as the tensor, and ends where its allocation does.
      const int shift = argument.value % ALIGNMENT;
      allocations[k] = static_cast<char*>(malloc(shift + argument.size));
      argument.value = reinterpret_cast<long long>(allocations[k] + shift);
      if (fread(allocations[k] + shift, argument.size, 1, stdin) != 1) return 2;
    }
    long long n_further;
    if (fread(&n_further, sizeof n_further, 1, stdin) != 1) return 2;
    struct Further {
      long long parameter, word, size, *place, address;
    }* further = static_cast<Further*>(calloc(n_further + 1, sizeof(Further)));
    for (Further* one = further; one < further + n_further; ++one) {
      if (fread(one, sizeof(long long), 3, stdin) != 3) return 2;
      one->place = reinterpret_cast<long long*>(arguments[one->parameter].value) + one->word;
      one->address = *one->place;
      *one->place = reinterpret_cast<long long>(malloc(one->size));
      if (fread(reinterpret_cast<void*>(*one->place), 1, one->size, stdin) != size_t(one->size))
        return 2;
    }
    if (const char* fault = launch(shape[0], shape[1], shape[2], shape[3], parameters)) {
      fputs(fault, stderr);
      return 1;
    }
    for (Further* one = further; one < further + n_further; ++one) {
      free(reinterpret_cast<void*>(*one->place));
      *one->place = one->address;
    }
    free(further);
    for (int k = 0; k < count; ++k) {
      if (allocations[k]) fwrite((char*)arguments[k].value, arguments[k].size, 1, stdout);
      free(allocations[k]);
    }
  }
  return 0;
}
