// Reads memory as fast as one thread can: several prefetched streams, of which one word in each cache line is used.
extern "C" long read_in_streams(const char* start, long bytes, int streams) {
  const long length = bytes / streams / 64 * 64;
  long sum = 0;
  for (long i = 0; i < length; i += 64) {
    for (int stream = 0; stream < streams; ++stream) {
      const char* line = start + stream * length + i;
      __builtin_prefetch(line + 2048);
      sum += *line;
    }
  }
  return sum;
}
