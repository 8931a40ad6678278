// Carries packets between two TUN devices, and holds each one back for a fixed time.
// Usage: link FIRST_DESCRIPTOR SECOND_DESCRIPTOR MICROSECONDS. It ends when its input closes.

#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Buffer = std::vector<char>;

// The largest IP packet, and room for the device's header.
constexpr size_t kBufferBytes = 65536 + 64;

struct Packet {
  Clock::time_point due;
  int target;
  Buffer bytes;
  size_t size;
};

// All packets wait equally long, so one queue keeps both directions in order.
std::deque<Packet> queue;
std::vector<Buffer> spare;

void Receive(int source, int target, Clock::duration delay) {
  if (spare.empty()) spare.emplace_back(kBufferBytes);
  const ssize_t size = read(source, spare.back().data(), kBufferBytes);
  if (size <= 0) return;
  queue.push_back({Clock::now() + delay, target, std::move(spare.back()), size_t(size)});
  spare.pop_back();
}

void DeliverFirst() {
  Packet& packet = queue.front();
  if (write(packet.target, packet.bytes.data(), packet.size) < 0) perror("link: packet lost");
  spare.push_back(std::move(packet.bytes));
  queue.pop_front();
}

timespec UntilFirstIsDue() {
  const auto left = std::max(queue.front().due - Clock::now(), Clock::duration::zero());
  const long nanoseconds = std::chrono::nanoseconds(left).count();
  return {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 4) return 2;
  pollfd watched[] = {
      {atoi(arguments[1]), POLLIN, 0}, {atoi(arguments[2]), POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}};
  const std::chrono::microseconds delay(atoi(arguments[3]));
  // Timers may otherwise fire 50 microseconds late.
  prctl(PR_SET_TIMERSLACK, 1);
  while (true) {
    const timespec wait = queue.empty() ? timespec{} : UntilFirstIsDue();
    if (ppoll(watched, 3, queue.empty() ? nullptr : &wait, nullptr) < 0) continue;
    if (watched[2].revents) return 0;
    for (int end : {0, 1}) {
      if (watched[end].revents & ~POLLIN) return 1;
      if (watched[end].revents) Receive(watched[end].fd, watched[1 - end].fd, delay);
    }
    if (!queue.empty() && queue.front().due <= Clock::now()) DeliverFirst();
  }
}
