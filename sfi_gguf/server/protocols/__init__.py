"""One file a protocol. Each translates its requests to an `Ask`, and the events of a reply to its own."""
