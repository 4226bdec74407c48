package source

import (
	"errors"
	"net/url"
	"regexp"
	"slices"
	"strings"

	getter "github.com/hashicorp/go-getter/v2"
)

var (
	gitForm = regexp.MustCompile(`^(git::|git://|ssh://|git@[^/]+:|github\.com/|gitlab\.com/)`)
	// What git-check-ref-format refuses, and what git would take for an option or a refspec.
	badRef = regexp.MustCompile(`^[-+/.]|[ ~^:?*\[\\]|\.\.|@\{|//|[/.]$`)
)

// go-getter's Bitbucket detector is left out because it calls Bitbucket's API.
var shorthands = []getter.Detector{new(getter.GitHubDetector), new(getter.GitLabDetector)}

func isGit(raw string) bool { return gitForm.MatchString(raw) }

func parseGit(raw string) (Source, error) {
	// The detectors would split a ref at its slashes.
	address, query, _ := strings.Cut(strings.TrimPrefix(raw, "git::"), "?")
	for _, shorthand := range shorthands {
		full, detected, err := shorthand.Detect(address, "")
		if err != nil {
			return Source{}, errors.New("write HOST/OWNER/REPOSITORY, or git::https://HOST/PATH")
		}
		if detected {
			address = strings.TrimPrefix(full, "git::")
		}
	}
	if !strings.HasPrefix(address, "https://") && !strings.HasPrefix(address, "http://") {
		return Source{}, errors.New("git is reached over HTTP only: write git::https://HOST/PATH")
	}
	repository, subdirectory := getter.SourceDirSubdir(address)
	s := Source{Kind: Git}
	var err error
	if s.URL, err = parseURL(repository); err != nil {
		return s, err
	}
	if decoded, err := url.PathUnescape(subdirectory); err == nil {
		subdirectory = decoded
	}
	parts := slices.DeleteFunc(strings.Split(subdirectory, "/"), func(part string) bool { return part == "" || part == "." })
	if slices.Contains(parts, "..") {
		return s, errors.New("the subdirectory must lie inside the repository")
	}
	s.Path = strings.Join(parts, "/")

	// No history is kept, so go-getter's depth changes nothing.
	var depth string
	if !readQuery(query, map[string]*string{"ref": &s.Ref, "depth": &depth}) {
		return s, errors.New("git takes only ?ref=; give a token with `bobbin credential set`")
	}
	if badRef.MatchString(s.Ref) {
		return s, errors.New("the ref is not the name of a branch, a tag or a commit")
	}
	return s, nil
}
