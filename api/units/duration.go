package units

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var durationPart = regexp.MustCompile(`^(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*`)

var durationUnits = map[string]time.Duration{
	"ms": time.Millisecond,
	"s":  time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
	"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
	"h": time.Hour, "hr": time.Hour, "hrs": time.Hour, "hour": time.Hour, "hours": time.Hour,
	"d": 24 * time.Hour, "day": 24 * time.Hour, "days": 24 * time.Hour,
}

// ParseDuration reads a time such as 90s, 1h30m, 10 min or 2d. Only zero may come without a unit.
func ParseDuration(text string) (time.Duration, error) {
	rest := strings.ToLower(strings.TrimSpace(text))
	if rest == "0" {
		return 0, nil
	}
	if rest != "" && strings.Trim(rest, "0123456789.") == "" {
		return 0, fmt.Errorf("%.40s needs a unit: write %.40[1]ss, %.40[1]sm or %.40[1]sh", rest)
	}
	total := 0.0
	for {
		part := durationPart.FindStringSubmatch(rest)
		if part == nil || durationUnits[part[2]] == 0 {
			return 0, fmt.Errorf("%.40q is not a length of time, such as 90s, 1h30m or 2d", text)
		}
		// The pattern admits only numbers, and one that is too large comes back infinite.
		count, _ := strconv.ParseFloat(part[1], 64)
		if total += count * float64(durationUnits[part[2]]); total >= math.MaxInt64 {
			return 0, fmt.Errorf("%.40q is too long", text)
		}
		if rest = rest[len(part[0]):]; rest == "" {
			return time.Duration(math.Round(total)), nil
		}
	}
}
