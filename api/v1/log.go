package v1

import "fmt"

// CutMarker is the line that stands in a log for the bytes that were dropped from its middle.
func CutMarker(bytes int64) []byte {
	return fmt.Appendf(nil, "\n[bobbin: %d bytes were cut here, because the log passed its limit (agent --log-limit)]\n", bytes)
}
