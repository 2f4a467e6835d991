// A faulty network link, for LD_PRELOAD: it flips a bit in each payload that gloo moves over TCP.
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <vector>

namespace {
// Gloo's own headers are shorter, and damage to them would only hang the job.
constexpr size_t kPayload = 64;
bool sending = false, receiving = false;
}  // namespace

extern "C" void corrupt(bool sent, bool received) { sending = sent, receiving = received; }

extern "C" ssize_t recv(int socket, void* data, size_t size, int flags) {
  static auto real = reinterpret_cast<decltype(&recv)>(dlsym(RTLD_NEXT, "recv"));
  ssize_t count = real(socket, data, size, flags);
  if (receiving && count >= ssize_t(kPayload)) static_cast<char*>(data)[count / 8 * 4] ^= 0x10;
  return count;
}

extern "C" ssize_t writev(int socket, const iovec* parts, int count) {
  static auto real = reinterpret_cast<decltype(&writev)>(dlsym(RTLD_NEXT, "writev"));
  if (!sending || !count || parts[count - 1].iov_len < kPayload) return real(socket, parts, count);
  std::vector<iovec> changed(parts, parts + count);
  auto* start = static_cast<char*>(changed.back().iov_base);
  std::vector<char> payload(start, start + changed.back().iov_len);
  payload[payload.size() / 8 * 4] ^= 0x20;
  changed.back().iov_base = payload.data();
  return real(socket, changed.data(), count);
}
