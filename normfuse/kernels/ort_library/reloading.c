// Lets a server put a new library in this one's place while sessions still run on it.
//
// Two things stand in the way. Writing over a loaded library, as cp does, changes the code under the process.
// And dlopen answers a path that it has seen with the library that it loaded then, whatever the file holds now.
#define _GNU_SOURCE
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "library.h"

// Where the loader put this library, and the path that it was given.
static struct dl_phdr_info self;

#define EACH_SEGMENT(segment) \
  for (const ElfW(Phdr)* segment = self.dlpi_phdr; segment < self.dlpi_phdr + self.dlpi_phnum; segment++)

static char* start_of(const ElfW(Phdr) * segment) { return (char*)self.dlpi_addr + segment->p_vaddr; }

static int find_self(struct dl_phdr_info* candidate, size_t size, void* unused) {
  self.dlpi_addr = candidate->dlpi_addr, self.dlpi_name = candidate->dlpi_name;
  self.dlpi_phdr = candidate->dlpi_phdr, self.dlpi_phnum = candidate->dlpi_phnum;
  EACH_SEGMENT(segment) {
    if (segment->p_type == PT_LOAD && (uintptr_t)&self - (uintptr_t)start_of(segment) < segment->p_memsz) return 1;
  }
  return 0;
}

// ---- Leaving the file

static char* page_of(char* address) { return address - (uintptr_t)address % getpagesize(); }

// Puts a copy in the place of the segment's pages. Where the system forbids that, they stay the file's.
static void detach(const ElfW(Phdr) * segment) {
  char* pages = page_of(start_of(segment));
  size_t size = start_of(segment) + segment->p_memsz - pages;
  int access = PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) | (segment->p_flags & PF_X ? PROT_EXEC : 0);
  void* copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) return;
  memcpy(copy, pages, size);
  if (mprotect(copy, size, access) || mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, pages) == MAP_FAILED)
    munmap(copy, size);
}

// dlopen also knows a library by its inode. While this is mapped, no other file can get that number.
static void* inode_holder = MAP_FAILED;

__attribute__((constructor)) static void leave_the_file(void) {
  dl_iterate_phdr(find_self, NULL);
  int file = open(self.dlpi_name, O_RDONLY | O_CLOEXEC);
  inode_holder = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, file, 0);
  close(file);
  if (inode_holder == MAP_FAILED) return;
  EACH_SEGMENT(segment) {
    if (segment->p_type == PT_LOAD) detach(segment);
  }
  EACH_SEGMENT(segment) {  // The loader had made these pages read-only.
    char *first = page_of(start_of(segment)), *end = page_of(start_of(segment) + segment->p_memsz);
    if (segment->p_type == PT_GNU_RELRO) mprotect(first, end - first, PROT_READ);
  }
}

__attribute__((destructor)) static void release_the_inode(void) {
  if (inode_holder != MAP_FAILED) munmap(inode_holder, 1);
}

// ---- Following the path

typedef struct {
  char* bytes;
  size_t size;
} Content;

// With no bytes if the file cannot be read.
static Content read_file(const char* path) {
  Content content = {0};
  FILE* file = fopen(path, "rbe");
  if (!file) return content;
  long size = fseek(file, 0, SEEK_END) ? -1 : ftell(file);
  rewind(file);
  if (size >= 0 && (content.bytes = malloc(size + 1))) content.size = fread(content.bytes, 1, size, file);
  fclose(file);
  return content;
}

// The loader may crash on a file that is still being copied. The table of sections follows all that it maps.
static bool is_whole(Content file) {
  const ElfW(Ehdr)* header = (const void*)file.bytes;
  return file.size >= sizeof *header && !memcmp(header->e_ident, ELFMAG, SELFMAG) &&
         header->e_shoff + (size_t)header->e_shnum * header->e_shentsize <= file.size;
}

static bool is_this_library(Content file) {
  EACH_SEGMENT(segment) {
    if (segment->p_type != PT_LOAD || segment->p_flags & PF_W) continue;
    if (segment->p_offset + segment->p_filesz > file.size) return false;
    if (memcmp(file.bytes + segment->p_offset, start_of(segment), segment->p_filesz)) return false;
  }
  return true;
}

static OrtStatus* cannot_reload(const char* cause) {
  char message[512];
  snprintf(message, sizeof message, "%s has changed since it was first loaded, and %s.", self.dlpi_name, cause);
  return ort->CreateStatus(ORT_FAIL, message);
}

// ONNX Runtime loads the copy, and so unloads it with the last session that may use it.
static OrtStatus* register_copy(OrtSessionOptions* options, Content file) {
  if (!is_whole(file)) return cannot_reload("is not a whole library now");
  int copy = memfd_create("normfuse", MFD_CLOEXEC);
  OrtStatus* status;
  if (copy < 0 || write(copy, file.bytes, file.size) != (ssize_t)file.size) {
    status = cannot_reload("there is no room for a copy of it");
  } else {
    // The descriptor's number will be used again, and dlopen must not know the name. So the time is spelled
    // into it, in steps that lead nowhere.
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    char path[256] = "/proc/self/fd/";
    for (uint64_t bits = now.tv_sec * 1000000000ull + now.tv_nsec; bits; bits /= 2) strcat(path, bits % 2 ? "./" : "/");
    sprintf(path + strlen(path), "%d", copy);
    status = ort->RegisterCustomOpsLibrary_V2(options, path);
  }
  close(copy);
  return status;
}

OrtStatus* register_replacement(OrtSessionOptions* options) {
  Content file = read_file(self.dlpi_name);
  OrtStatus* status = file.bytes && !is_this_library(file) ? register_copy(options, file) : NULL;
  free(file.bytes);
  return status;
}
