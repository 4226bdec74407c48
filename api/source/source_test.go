package source

import (
	"flag"
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

var digest = strings.Repeat("ab", 32)

func TestParse(t *testing.T) {
	// Kind, name, URL, bucket, path, ref and endpoint.
	for raw, want := range map[string]string{
		"https://h/a%2Fb//c%7e.tgz?b=1&a=%2f+#x":       "0|c~.tgz|https://h/a%2Fb//c%7e.tgz?b=1&a=%2f+||||",
		"HTTP://h/a%2Fb ü?q=a b":                       "0|b ü|http://h/a%2Fb%20%C3%BC?q=a%20b||||",
		"https://github.com/o/r.git":                   "0|r.git|https://github.com/o/r.git||||",
		"https://h":                                    "0||https://h||||",
		"s3://bucket/d=1%3A/k#1?versionId=a+b":         "1|k#1|<nil>|bucket|d=1%3A/k#1|a+b|",
		"s3://bucket/p/?endpoint=h:9000&region=r":      "1|p|<nil>|bucket|p/||https://h:9000",
		"s3://bucket":                                  "1|bucket|<nil>|bucket|||",
		"git::https://h/r.git//a/b/?ref=v1+2&depth=1":  "2|b|https://h/r.git||a/b|v1+2|",
		"github.com/o/r?ref=feature/x":                 "2|r|https://github.com/o/r.git|||feature/x|",
		"github.com/o/r//sub":                          "2|sub|https://github.com/o/r.git||sub||",
		"gitlab.com/o/r/sub":                           "2|sub|https://gitlab.com/o/r.git||sub||",
		"file:///data/../a%20b/":                       "3|a b|<nil>||/a b||",
		"file:///100%":                                 "3|100%|<nil>||/100%||",
		"upload://" + digest + "/a?b.py":               "4|a?b.py|<nil>||a?b.py||",
		"docker://python:3.13":                         "5|python|<nil>||docker.io/library/python||",
		"docker://localhost:5000/a/b@sha256:" + digest: "5|b|<nil>||localhost:5000/a/b||",
		"stage://job_1/m/3":                            "6|3|<nil>||job_1/m/3||",
	} {
		s, err := Parse(raw)
		if got := fmt.Sprintf("%d|%s|%v|%s|%s|%s|%s", s.Kind, s.Name(), s.URL, s.Bucket, s.Path, s.Ref, s.Endpoint); err != nil || got != want {
			t.Errorf("%s: got %s, %v; want %s", raw, got, err, want)
		}
		if IsLocalPath(raw) {
			t.Errorf("%s is taken for a local path", raw)
		}
	}
}

func TestRefusals(t *testing.T) {
	for raw, want := range map[string]string{
		"": "empty", "ftp://u:SECRET@h/a": "must start with", "https://u:SECRET/x@h/a": "not a valid URL", "https:///a": "no host",
		"https://h/a\n?t=SECRET": "control character", "https:/h/a?t=SECRET": "must start with", "file://data/a": "three slashes",
		"s3://KEY:SECRET/x@bucket/a": "bobbin credential", "s3://bucket/a?aws_access_key_secret=SECRET": "bobbin credential",
		"s3://bucket/a?endpoint=https://u:SECRET@h": "endpoint must be", "git@github.com:o/r": "HTTP only",
		"git::file:///r": "HTTP only", "git::ext::sh": "HTTP only", "git::https://h/r?sshkey=SECRET": "only ?ref=",
		"git::https://h/r?ref=--force": "not the name", "git::https://h/r//a/%2e%2e/..": "inside the repository",
		"github.com/o": "OWNER", "upload://12/a": "SHA256", "docker://A B": "image reference", "https://h/" + strings.Repeat("a", maxLength): "limit",
	} {
		if _, err := Parse(raw); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "SECRET") || IsLocalPath(raw) {
			t.Errorf("%.60q: got %v, want %q", raw, err, want)
		}
	}
	for _, raw := range []string{"a.py", "./github.com/o/r", "/abs/a:b", `C:\data`, "C://data", "../a@b", "d/http://x"} {
		if !IsLocalPath(raw) || Redact(raw) != raw {
			t.Errorf("%s: local is %v, and shown as %s", raw, IsLocalPath(raw), Redact(raw))
		}
	}
}

func TestRedactAndSigned(t *testing.T) {
	for _, c := range []struct {
		raw, shown string
		signed     bool
	}{
		{"https://u:p@h/@scope/a#x", "https://h/@scope/a", true},
		{"https://h/a?X-Amz-Signature=x", "https://h/a", true},
		{"https://h/a?sv=1&sig=x", "https://h/a", true},
		{"https://h/a?private_token=x&ref=x", "https://h/a", true},
		{"https://h/a?download=true&design=1", "https://h/a", false},
		{"git::https://t@h/r//d?depth=1&ref=a/b", "git::https://h/r//d?ref=a/b", true},
		{"s3://bucket/k?region=r&versionId=1", "s3://bucket/k?versionId=1", false},
		{"docker://alpine:3@sha256:" + digest, "docker://alpine:3@sha256:" + digest, false},
		{"docker://alpine:edge", "docker://alpine:edge", false},
		{"archive:https://u:p@h/a?x", "archive:https://h/a", false},
	} {
		s, _ := Parse(c.raw)
		if Redact(c.raw) != c.shown || s.Signed() != c.signed {
			t.Errorf("%s: shown as %s, signed %v", c.raw, Redact(c.raw), s.Signed())
		}
	}
}

func TestSecretsAreNeverShown(t *testing.T) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		t.Fatal(err)
	}
	junk := rapid.StringOfN(rapid.RuneFrom([]rune("a1/?#:%&= [é")), 0, 4, -1)
	rapid.Check(t, func(t *rapid.T) {
		raw := rapid.SampledFrom([]string{"https://", "git::http://", "s3://", "ftp://", " https://", "https:/"}).Draw(t, "scheme")
		if rapid.Bool().Draw(t, "user info") {
			raw += "user:SECRET" + junk.Draw(t, "password") + "SECRET@"
		}
		raw += "host/" + junk.Draw(t, "path") + "?token=" + junk.Draw(t, "token") + "SECRET"
		s, err := Parse(raw)
		if shown := fmt.Sprint(Redact(raw), s, err); strings.Contains(shown, "SECRET") {
			t.Fatalf("%q is shown as %q", raw, shown)
		}
	})
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{"https://u:p@h:1/a?b#c", "git::https://h/r//d?ref=x", "github.com/o/r/d", "s3://bucket/k?endpoint=h", "file:///a", "docker://a:b"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, raw string) {
		Under(raw, raw)
		s, err := Parse(raw)
		if strings.ContainsAny(fmt.Sprint(Redact(raw), err), "\n\x1b") {
			t.Errorf("%q is shown with a control character", raw)
		}
		if err == nil && (IsLocalPath(raw) || s.Name() == ".." || strings.Contains(s.Name(), "/") || strings.HasPrefix(s.Ref, "-") && s.Kind == Git) {
			t.Errorf("%q has the name %q and the ref %q", raw, s.Name(), s.Ref)
		}
	})
}

func TestUnder(t *testing.T) {
	for pair, want := range map[string]bool{
		"https://h/team/a https://h/team": true, "https://H:443/team/a?x h/team/": true, "https://h/a https://h": true,
		"https://h/team2/a https://h/team": false, "https://h.evil/a https://h": false, "https://h@evil/a https://h": false,
		"http://h/a https://h": false, "http://h/a h": false, "https://h:1/a https://h": false, "https://h/a ": false,
		"https://h/team/../a h/team": false, "https://h/team/%2e%2e/a h/team": false, "https://h/team/%252e%252e/a h/team": false,
		"https://h/team/..;/a h/team": false, `https://h/team/..\a h/team`: false,
		"github.com/o/r//d?ref=x https://github.com/o/r": true, "git::https://h/o/r git::https://h/o/r.git": true, "github.com/o/r2 github.com/o/r": false,
		"s3://bucket/a/b s3://bucket/a": true, "s3://bucket2/a s3://bucket": false, "s3://bucket/a s3://": true, "s3://bucket/a bucket": false,
		"docker://python:3 docker.io": true, "docker://h.io:1/o/i:t h.io:1/o": true, "docker://h.io/o2/i h.io/o": false, "docker://h.io/i ": false,
		"file:///a/b file:///a": false,
	} {
		if raw, prefix, _ := strings.Cut(pair, " "); Under(raw, prefix) != want {
			t.Errorf("Under(%q, %q) is not %v", raw, prefix, want)
		}
	}
}

func TestParseCredential(t *testing.T) {
	const keys = "map[] A B T r http://h:1"
	for kind, cases := range map[v1.Credential_Type]map[string]string{
		v1.Credential_HTTP: {
			"\uFEFFt\r\n": "map[Authorization:[Bearer t]]", "Bearer t": "map[Authorization:[Bearer t]]", "u:p": "map[Authorization:[Basic dTpw]]",
			"x-key: a:b\r\n\r\nCookie: c=d\n": "map[Cookie:[c=d] X-Key:[a:b]]", "SECRET\nSECRET": "", "a SECRET": "", " \n": "", "SECRET\x00": "",
		},
		v1.Credential_GIT: {"t\n": "x-access-token t map[]", "u:p:q r": "u p:q r map[]", "SECRET\nb": ""},
		v1.Credential_S3: {
			"export AWS_ACCESS_KEY_ID='A'\nAWS_SECRET_ACCESS_KEY=B\nAWS_SESSION_TOKEN=T\nAWS_REGION=r\nAWS_ENDPOINT_URL=http://h:1/":                      keys,
			"[default]\r\n# c\r\naws_access_key_id = A\r\naws_secret_access_key = B\naws_session_token=T\nregion=r\nendpoint_url=http://h:1\noutput=json": keys,
			`{"Version": 1, "AccessKeyId": "A", "SecretAccessKey": "B", "SessionToken": "T", "region": "r", "endpoint": "http://h:1"}`:                    keys,
			`{"Credentials": {"AccessKeyId": "A", "SecretAccessKey": "B"}}`:                                                                               "map[] A B",
			"endpoint=h": "map[] https://h", "secret_key=SECRET": "", "SECRET": "", "{SECRET": "", "access_key=A\nsecret_key=SECRET\naccess_key=C": "",
		},
	} {
		for value, want := range cases {
			s, err := ParseCredential(&v1.Credential{Type: kind, Value: value})
			got := strings.Join(strings.Fields(fmt.Sprintln(s.Username, s.Password, s.Header, s.AccessKey, s.SecretKey, s.SessionToken, s.Region, s.Endpoint)), " ")
			if (err != nil) != (want == "") || (err == nil && got != want) || strings.Contains(strings.ReplaceAll(fmt.Sprint(s, err), "AWS_SECRET", ""), "SECRET") {
				t.Errorf("%v %q: got %s, %v; want %s", kind, value, got, err, want)
			}
		}
	}
}
