package units

import (
	"strings"
	"testing"
	"time"
)

func TestParseDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"0": 0, "90s": 90 * time.Second, "1h30m": 90 * time.Minute, "1.5 H": 90 * time.Minute,
		"1 hour 30 min": 90 * time.Minute, "2d": 48 * time.Hour, "0.3s": 300 * time.Millisecond, "5ms": 5 * time.Millisecond,
	} {
		if got, err := ParseDuration(text); got != want || err != nil {
			t.Errorf("ParseDuration(%q) = %v, %v; want %v", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"60": "write 60s, 60m or 60h", "": "not a length", "-1s": "not a length", "1h30": "not a length",
		"01:30:00": "not a length", "2 moons": "not a length", "999999d": "too long",
	} {
		if _, err := ParseDuration(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("ParseDuration(%q): %v; want %q", text, err, want)
		}
	}
}
