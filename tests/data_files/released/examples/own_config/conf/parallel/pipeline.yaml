pp: 2
schedule: interleaved
