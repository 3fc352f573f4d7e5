// Joins a job of one rank, and prints how many inits the strict plugin has had.
// Usage: nccl_beside PLUGIN
#include <dlfcn.h>
#include <stdio.h>

#include "weft.h"

int main(int argc, char **argv) {
  weft_comm comm;
  if (weft_join(NULL, &comm, WEFT_BLOCK) != WEFT_OK) {
    fprintf(stderr, "%s\n", weft_last_error());
    return 1;
  }
  printf("%ld", *(long *)dlsym(dlopen(argv[1], RTLD_NOW), "strict_inits"));
  return weft_close(comm) != WEFT_OK;
}
