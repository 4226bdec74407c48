package unpack

import (
	"bytes"
	"os"
	"slices"
	"testing"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

var compressors = map[string]string{"gz": "gzip -1", "zst": "zstd", "xz": "xz -0", "bz2": "bzip2 -1"}

// largeTar stays longer than the head when it is compressed.
func largeTar(t tester) []byte {
	return tarOf(t, "d/", "d/noise="+string(noise(headReaders.size+100_000)), "last=entry")
}

// eachDecoder runs test on a small and a large tar, and on the large one with and without programs.
func eachDecoder(t *testing.T, test func(t *testing.T, compress string, plain []byte, tools func(*run))) {
	small, large := tarOf(t, "d/", "d/noise="+string(noise(9000)), "last=entry"), largeTar(t)
	for name, compress := range compressors {
		t.Run(name+" small", func(t *testing.T) { t.Parallel(); test(t, compress, small, withTools) })
		t.Run(name+" large", func(t *testing.T) { t.Parallel(); test(t, compress, large, withoutTools) })
		if name == "xz" || name == "bz2" {
			t.Run(name+" program", func(t *testing.T) { t.Parallel(); test(t, compress, large, withTools) })
		}
	}
}

func TestMembersAndPadding(t *testing.T) {
	eachDecoder(t, func(t *testing.T, compress string, plain []byte, tools func(*run)) {
		want := judged(t, plain, gnuTar, "fd")
		members := slices.Concat(shell(t, "", compress, plain[:3000]), shell(t, "", compress, nil), shell(t, "", compress, plain[3000:]))
		for _, padding := range []int{0, 4, 2 << 20} {
			sameTree(t, unpacked(t, slices.Concat(members, make([]byte, padding)), Options{}, tools), want, "fd")
		}
	})
}

func TestDamageIsRefused(t *testing.T) {
	eachDecoder(t, func(t *testing.T, compress string, plain []byte, tools func(*run)) {
		data := shell(t, "", compress, plain)
		for _, size := range []int{12, len(data) - 1000, len(data) - 1} {
			refused(t, data[:size], Options{}, "cut off", tools)
		}
		for _, at := range []int{len(data) - 2000, len(data) - 3} {
			data[at] ^= 0x55
			refused(t, data, Options{}, "publish it again", tools)
			data[at] ^= 0x55
		}
	})
}

func TestLoneCompressedFile(t *testing.T) {
	// It starts as a disk image does, and as an empty tar does.
	content := slices.Concat(make([]byte, 64<<10), noise(headReaders.size+100_000))
	for extension, compress := range compressors {
		for _, want := range [][]byte{nil, []byte("text"), content} {
			data := shell(t, "", compress, want)
			dst := unpacked(t, slices.Concat(data, make([]byte, 8)), Options{Name: "disk.img." + extension})
			if got, err := os.ReadFile(dst + "/disk.img"); err != nil || !bytes.Equal(got, want) {
				t.Errorf("%s: %d bytes, want %d (%v)", extension, len(got), len(want), err)
			}
			// A second member with a damaged start must not pass for the end.
			refused(t, slices.Concat(data, []byte("?"), data[1:]), Options{}, "publish it again")
		}
	}
	for source, want := range map[string]string{"": "data", "..": "data", ".gz": "data", "A.GZ": "A", "a.bin": "a.bin"} {
		if got := loneName(source, gzipCodec); got != want {
			t.Errorf("%q is named %q, want %q", source, got, want)
		}
	}
}

func TestZstdFrames(t *testing.T) {
	const skippable = `printf '\x50\x2a\x4d\x18\x03\0\0\0abc'; `
	plain := tarOf(t, "zeros="+string(make([]byte, 1<<20)), "a=1")
	want := judged(t, plain, gnuTar, "f")
	for _, script := range []string{skippable + "zstd; " + skippable, "zstd --long", "zstd --no-check", "pzstd", `zstd; printf '\0'`} {
		sameTree(t, unpacked(t, shell(t, "", script, plain), Options{}), want, "f")
	}
	refused(t, shell(t, "", "zstd --long=31", plain), Options{}, "limit of 512 MiB")
}

func TestWhatIsNoArchive(t *testing.T) {
	for data, words := range map[string]string{
		"":                               "the source is empty",
		"\n <!DOCTYPE html><html>log in": "not an archive: the server sent HTML",
		"\ufeff<html>":                   "the server sent HTML",
		"version https://git-lfs.github": "Git LFS",
		"a,b\n1,2\n":                     "not an archive",
		"#!/bin/sh\n":                    "not an archive",
		string(make([]byte, 2<<20)):      "not an archive",
	} {
		refused(t, []byte(data), Options{}, words)
	}
}

func TestBrokenProgramIsTheNodesFault(t *testing.T) {
	dir, data := tempDir(t), shell(t, "", "xz -0", largeTar(t))
	shell(t, dir, `printf '#!/bin/sh\nkill -9 $$\n' >killed; chmod +x killed`, nil)
	for _, program := range []string{"/killed", "/missing"} {
		dst, _, err := try(t, bytes.NewReader(data), Options{}, func(u *run) {
			u.findTool = func(string) (string, error) { return dir + program, nil }
		})
		checkFailure(t, dst, err, v1.Failure_NODE_FAULT, "decoder")
	}
}
