package units

import (
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestParseBytes(t *testing.T) {
	for text, want := range map[string]int64{
		"512m": 512 << 20, "512Mi": 512 << 20, "512 MiB": 512 << 20, "0.5GiB": 512 << 20, " 512MB ": 512 << 20,
		".5g": 512 << 20, "512\u00a0mib": 512 << 20, "0": 0, "7B": 7, "2T": 2 << 40, "0.1k": 103,
	} {
		if got, err := ParseBytes(text); got != want || err != nil {
			t.Errorf("ParseBytes(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"512": "needs a unit", "": "not a size", "-1G": "not a size", "1,5G": "not a size", "1e3M": "not a size",
		"lots": "not a size", "1.2.3G": "not a size", "5 cows": "not a unit", "5iB": "not a unit",
		"5KM": "not a unit", "8EiB": "too large",
	} {
		if _, err := ParseBytes(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("ParseBytes(%q): %v; want %q", text, err, want)
		}
	}
}

func TestFormatBytes(t *testing.T) {
	for n, want := range map[int64]string{
		0: "0 B", 1023: "1023 B", 1024: "1 KiB", 3 << 19: "1.5 MiB", 64 << 30: "64 GiB", 1<<20 - 1: "1 MiB",
	} {
		if got := FormatBytes(n); got != want {
			t.Errorf("FormatBytes(%d) = %q; want %q", n, got, want)
		}
	}
}

func TestFlagTextIsExact(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := Bytes(rapid.Int64Range(0, 1<<52).Draw(t, "size"))
		var got Bytes
		if err := got.Set(want.String()); err != nil || got != want {
			t.Fatalf("%q came back as %d, %v", want, got, err)
		}
	})
}
