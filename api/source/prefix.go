package source

import (
	"cmp"
	"net/url"
	"slices"
	"strings"
)

// place is where a source lies, spelt so that equal places compare equal.
type place struct {
	origin   string
	segments []string
}

// Under reports whether a source lies under a credential's prefix, which ends only at a host or a
// whole path segment. A prefix without a scheme means HTTPS, or a registry; "s3://" alone means every
// bucket. Nothing lies under an empty prefix.
func Under(raw, prefix string) bool {
	s, err := Parse(raw)
	if err != nil {
		return false
	}
	inner, ok := s.place()
	outer, prefixOK := prefixPlace(s.Kind, prefix)
	n := len(outer.segments)
	return ok && prefixOK && inner.origin == outer.origin && !slices.ContainsFunc(inner.segments, climbs) &&
		n <= len(inner.segments) && slices.Equal(inner.segments[:n], outer.segments)
}

func (s Source) place() (place, bool) {
	switch s.Kind {
	case HTTP, Git:
		return urlPlace(s.Kind, s.URL), true
	case S3:
		return place{"s3", segments(s.Bucket + "/" + s.Path)}, true
	case Registry:
		return registryPlace(s.Path), true
	default:
		return place{}, false
	}
}

func prefixPlace(kind Kind, prefix string) (place, bool) {
	switch kind {
	case S3:
		rest, ok := strings.CutPrefix(prefix, "s3://")
		return place{"s3", segments(rest)}, ok
	case Registry:
		return registryPlace(strings.TrimPrefix(strings.TrimPrefix(prefix, "docker://"), "https://")), true
	case Git:
		prefix = strings.TrimPrefix(prefix, "git::")
	}
	if !strings.Contains(prefix, "://") {
		prefix = "https://" + prefix
	}
	u, err := parseURL(prefix)
	if err != nil {
		return place{}, false
	}
	return urlPlace(kind, u), true
}

func urlPlace(kind Kind, u *url.URL) place {
	path := u.Path
	if kind == Git {
		path = strings.TrimSuffix(strings.TrimRight(path, "/"), ".git")
	}
	return place{Origin(u), segments(path)}
}

func registryPlace(name string) place {
	host, path, _ := strings.Cut(name, "/")
	return place{strings.ToLower(host), segments(path)}
}

// Origin returns the scheme, host and port of an HTTP URL, in one spelling.
func Origin(u *url.URL) string {
	port := "443"
	if u.Scheme == "http" {
		port = "80"
	}
	return u.Scheme + " " + strings.ToLower(u.Hostname()) + " " + cmp.Or(u.Port(), port)
}

func segments(path string) []string {
	path = strings.TrimSuffix(strings.TrimPrefix(path, "/"), "/")
	if path == "" {
		return nil
	}
	return strings.Split(path, "/")
}

// climbs reports whether some server would take a decoded segment for "..": they differ on
// backslashes, on ";" parameters, and on how often they decode.
func climbs(segment string) bool {
	if again, err := url.PathUnescape(segment); err == nil {
		segment = again
	}
	return slices.Contains(strings.FieldsFunc(segment, func(r rune) bool { return strings.ContainsRune(`/\;`, r) }), "..")
}
