// Lets the SYCL runtime of 2026 read the device images that DPC++ 2025 embeds in a library.
//
// The compiler describes an image in a form that has a manifest. The runtime reads version 3 of
// sycl_device_binary_struct, which has none. The linker's --wrap puts this file between the two.

#include <cstdint>
#include <map>

namespace {

struct Header {
  uint16_t version;
  uint8_t kind, format;
  const char *target, *compile_options, *link_options;
};

struct Range {
  const void *begin, *end;
};

struct OldImage {
  Header header;
  Range manifest, code, entries, properties;
};

struct NewImage {
  Header header;
  Range code, entries, properties;
};

template <class Image>
struct Images {
  uint16_t version, count;
  const Image* first;
  Range host_entries;
};

// The runtime knows an image by its address, and reads it until the process ends.
Images<NewImage>* converted(const Images<OldImage>* old) {
  static auto& known = *new std::map<const void*, Images<NewImage>>;
  if (known.count(old) == 0) {
    auto* images = new NewImage[old->count];
    for (int i = 0; i < old->count; ++i) {
      const OldImage& image = old->first[i];
      images[i] = {image.header, image.code, image.entries, image.properties};
      images[i].header.version = 3;
    }
    known[old] = {old->version, old->count, images, old->host_entries};
  }
  return &known[old];
}

}  // namespace

extern "C" {

void __real___sycl_register_lib(void* images);
void __real___sycl_unregister_lib(void* images);

void __wrap___sycl_register_lib(const void* images) {
  __real___sycl_register_lib(converted(static_cast<const Images<OldImage>*>(images)));
}

void __wrap___sycl_unregister_lib(const void* images) {
  __real___sycl_unregister_lib(converted(static_cast<const Images<OldImage>*>(images)));
}
}
