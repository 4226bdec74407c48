// Package units reads and writes sizes and lengths of time as people type them. It stores nothing.
package units

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"
)

// Every unit is a power of 1024, however it is spelt, as in Docker and the JVM.
const prefixes = "KMGTPE"

// ParseBytes reads a size such as 512m, 512Mi, 512 MiB or 0.5GiB. Only zero may come without a unit.
func ParseBytes(text string) (int64, error) {
	text = strings.TrimSpace(text)
	number := strings.TrimRightFunc(text, unicode.IsLetter)
	unit := text[len(number):]
	number = strings.TrimSpace(number)

	value, err := strconv.ParseFloat(number, 64)
	scale, known := scaleOf(unit)
	switch {
	case err != nil || strings.Trim(number, "0123456789.") != "":
		return 0, fmt.Errorf("%.40q is not a size: write a number and a unit, such as 512MiB or 1.5GiB", text)
	case value == 0 && unit == "":
		return 0, nil
	case unit == "":
		return 0, fmt.Errorf("%s needs a unit: write %[1]sMiB or %[1]sGiB", number)
	case !known:
		return 0, fmt.Errorf("%.40q is not a unit: use B, KiB, MiB, GiB or TiB", unit)
	case value*scale >= math.MaxInt64:
		return 0, fmt.Errorf("%.40q is too large", text)
	}
	return int64(math.Ceil(value * scale)), nil
}

func scaleOf(unit string) (float64, bool) {
	unit = strings.ToUpper(unit)
	if unit == "B" {
		return 1, true
	}
	prefix := strings.TrimSuffix(strings.TrimSuffix(unit, "B"), "I")
	power := strings.Index(prefixes, prefix) + 1
	return math.Pow(1024, float64(power)), len(prefix) == 1 && power > 0
}

// FormatBytes writes a size to one decimal place: "64 GiB", "1.5 MiB".
func FormatBytes(n int64) string {
	value, unit := float64(n), "B"
	for _, prefix := range prefixes {
		// What would be rounded to 1024 takes the next unit.
		if math.Abs(value) < 1023.95 {
			break
		}
		value, unit = value/1024, string(prefix)+"iB"
	}
	return strings.TrimSuffix(strconv.FormatFloat(value, 'f', 1, 64), ".0") + " " + unit
}

// Bytes is a size that can be a command-line flag.
type Bytes int64

// Set implements pflag.Value.
func (b *Bytes) Set(text string) error {
	n, err := ParseBytes(text)
	if err == nil {
		*b = Bytes(n)
	}
	return err
}

// String is exact, unlike FormatBytes, so it can be passed on to another program.
func (b Bytes) String() string {
	// pflag leaves a default of "0" out of the help.
	if b == 0 {
		return "0"
	}
	short := FormatBytes(int64(b))
	if n, _ := ParseBytes(short); n == int64(b) {
		return short
	}
	return fmt.Sprintf("%d B", int64(b))
}

// Type implements pflag.Value.
func (Bytes) Type() string { return "size" }
