package fetch

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/johannesboyne/gofakes3"
	"github.com/johannesboyne/gofakes3/backend/s3mem"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// store is an S3 server with one bucket, "bucket", which is in eu-west-1.
type store struct {
	*s3mem.Backend
	t   *testing.T
	url string
	// before sees each request first.
	before atomic.Pointer[func(*http.Request)]
}

func newStore(t *testing.T, versioned bool) *store {
	s := &store{Backend: s3mem.New(), t: t}
	check(t, s.CreateBucket("bucket"))
	if versioned {
		check(t, s.SetVersioningConfiguration("bucket", gofakes3.VersioningConfiguration{Status: gofakes3.VersioningEnabled}))
	}
	server := gofakes3.New(s.Backend).Server()
	s.url = serve(t, func(w http.ResponseWriter, r *http.Request) {
		if before := s.before.Load(); before != nil {
			(*before)(r)
		}
		switch signature := r.Header.Get("Authorization"); {
		case !strings.Contains(signature, "Credential=KEY/") || r.Header.Get("X-Amz-Security-Token") != "SECRET2":
			http.Error(w, "<Error><Code>AccessDenied</Code><Message>SECRET</Message></Error>", http.StatusForbidden)
		case !strings.Contains(signature, "/eu-west-1/"):
			http.Error(w, "<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>", http.StatusBadRequest)
		default:
			server.ServeHTTP(w, r)
		}
	})
	return s
}

func (s *store) put(content files) {
	for key, data := range content {
		_, err := s.PutObject("bucket", key, map[string]string{}, strings.NewReader(data), int64(len(data)), nil)
		check(s.t, err)
	}
}

func (s *store) keys(r Request) Request {
	return r.with(v1.Credential_S3, "AWS_ACCESS_KEY_ID=KEY\nAWS_SECRET_ACCESS_KEY=SECRET\nAWS_SESSION_TOKEN=SECRET2\nAWS_ENDPOINT_URL="+s.url)
}

func TestS3Object(t *testing.T) {
	for _, versioned := range []bool{false, true} {
		s, f := newStore(t, versioned), loopback(t)
		const key = "day=1%3A2/a b+ü"
		s.put(files{key: "one"})
		r := s.keys(file("s3://bucket/" + key))
		first := run(t, f, r).isFile([]byte("one"))
		run(t, f, r.knowing(first.Version)).isUnchanged(first.Version)
		s.put(files{key: "two"})
		run(t, f, r.knowing(first.Version)).isFile([]byte("two"))
		if o := run(t, f, r.pinned(first)); versioned {
			o.isFile([]byte("one"))
		} else {
			o.fails(v1.Failure_SOURCE_CHANGED, "changed")
		}
		run(t, f, s.keys(file("s3://bucket/missing"))).fails(v1.Failure_BAD_SOURCE, "NoSuchKey")
	}
}

func TestS3KeysGoOnlyToTheirEndpoint(t *testing.T) {
	s, f := newStore(t, false), loopback(t)
	other := serve(t, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header.Get("Authorization"), r.Header.Get("X-Amz-Security-Token"))
	})
	t.Setenv("AWS_ACCESS_KEY_ID", "KEY")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "SECRET")
	run(t, f, s.keys(file("s3://bucket/a?endpoint="+other))).isFile(nil)
	run(t, f, file("s3://bucket/a?endpoint="+other)).isFile(nil)
	run(t, f, file("s3://bucket/a?endpoint="+s.url)).fails(v1.Failure_BAD_SOURCE, "403 Forbidden (AccessDenied)")
	run(t, f, s.keys(file("s3://bucket/a?region=other.test/"))).fails(v1.Failure_BAD_SOURCE, "region")
}

func TestAddressesOfAWS(t *testing.T) {
	for name, want := range map[string]string{
		"logs": "https://logs.s3.eu-west-1.amazonaws.com/a%20b/c", "my.logs": "https://s3.eu-west-1.amazonaws.com/my.logs/a%20b/c",
	} {
		s, err := loopback(t).newSession("", "s3://"+name, nil, nil)
		check(t, err)
		equal(t, "URL", (&bucket{session: s}).url(s3Request{key: "a b/c"}, "eu-west-1"), want)
	}
}

func TestS3Prefix(t *testing.T) {
	s, f := newStore(t, false), loopback(t)
	want := files{"large": string(noise(smallObject+1, 1)), "empty": "", "a b+c%20": "odd"}
	for i := range 1100 {
		want[fmt.Sprintf("d%d/%d", i%3, i)] = fmt.Sprint(i)
	}
	for name, data := range want {
		s.put(files{"p/" + name: data})
	}
	s.put(files{"p/": "", "p/d0/": "", "p2/other": "x"})
	r := s.keys(file("s3://bucket/p/"))
	first := run(t, f, r).isTree(want)
	run(t, f, r.knowing(first.Version)).isUnchanged(first.Version)
	some := run(t, f, s.keys(matching("s3://bucket/p/", "^d1/1$")).pinned(first)).isTree(files{"d1/1": "1"})
	equal(t, "bytes fetched for a pattern", some.SourceBytes, 1)
	equal(t, "error without room", runWithRoom(t, f, r, 100_000).err, errNoRoom)

	s.put(files{"p/d0": "also a folder", "q/../up": "x"})
	run(t, f, r.pinned(first)).fails(v1.Failure_SOURCE_CHANGED, "changed")
	run(t, f, r.knowing(first.Version)).fails(v1.Failure_BAD_SOURCE, "both an object and a folder")
	run(t, f, s.keys(file("s3://bucket/q/"))).fails(v1.Failure_BAD_SOURCE, "no name that a file could have")
	run(t, f, s.keys(file("s3://bucket/none/"))).fails(v1.Failure_BAD_SOURCE, "no objects")
}

func TestS3PrefixIsOneMomentOfTheBucket(t *testing.T) {
	s, f := newStore(t, true), loopback(t)
	s.put(files{"p/a": "0", "p/b": "0"})
	time.Sleep(2 * time.Millisecond)
	var changed atomic.Bool
	s.before.Store(new(func(r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/p/b") && !changed.Swap(true) {
			s.put(files{"p/a": "1", "p/b": "1"})
		}
	}))
	r := s.keys(file("s3://bucket/p/"))
	first := run(t, f, r).isTree(files{"a": "1", "b": "1"})

	// The history has times in milliseconds.
	time.Sleep(2 * time.Millisecond)
	s.put(files{"p/a": "2", "p/c": "2"})
	_, err := s.DeleteObject("bucket", "p/b")
	check(t, err)
	run(t, f, r.pinned(first)).isTree(files{"a": "1", "b": "1"})
}
