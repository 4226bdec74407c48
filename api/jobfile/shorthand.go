package jobfile

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// ParseResource reads SOURCE[#NAME[,KEY=VALUE…]], with a job file's resource keys. NAME may be left
// out, and a key that stands alone is true.
func ParseResource(typed string, kind v1.Resource_Type) (*v1.Resource, error) {
	r := &v1.Resource{Source: typed, Type: kind}
	hash := strings.LastIndexByte(typed, '#')
	if hash < 0 {
		return r, nil
	}
	r.Source = typed[:hash]
	keys := slices.DeleteFunc(resourceKeys(), func(k key[resource]) bool { return k.name == "source" })
	names := keyNames(keys)
	options := splitOptions(typed[hash+1:], names)
	if name, _, paired := strings.Cut(options[0], "="); !paired || nearest(name, names) == "" {
		r.Name, options = options[0], options[1:]
	}
	for _, option := range options {
		name, value, paired := strings.Cut(option, "=")
		name = strings.TrimSpace(name)
		i := slices.Index(names, name)
		switch {
		case option == "":
			continue
		case i < 0:
			return nil, fmt.Errorf("unknown key %.60q: the keys are %s", name, strings.Join(names, ", "))
		case !paired && keys[i].schema["type"] != "boolean":
			return nil, fmt.Errorf("write %s=VALUE", name)
		case !paired:
			value = "true"
		}
		err := keys[i].read(&reader{}, r, &yaml.Node{Kind: yaml.ScalarNode, Value: value}, field(name))
		if fault, ok := errors.AsType[*Error](err); ok {
			return nil, errors.New(fault.Message)
		}
	}
	if r.GetPattern() != "" && r.GetType() == v1.Resource_ARCHIVE {
		r.Type = v1.Resource_PATTERN
	}
	return r, nil
}

// splitOptions cuts at commas, but not at those within a pattern.
func splitOptions(text string, names []string) []string {
	var options []string
	for part := range strings.SplitSeq(text, ",") {
		name, _, paired := strings.Cut(part, "=")
		isOption := slices.Contains(names, name) || (paired && isName(name, "_"))
		if last := len(options) - 1; last >= 0 && strings.HasPrefix(options[last], "pattern=") && !isOption {
			options[last] += "," + part
		} else {
			options = append(options, part)
		}
	}
	return options
}

// ParsePriority reads a priority as a job file has it.
func ParsePriority(typed string) (v1.JobSpec_Priority, error) {
	return priorities.read(&reader{}, &yaml.Node{Kind: yaml.ScalarNode, Value: typed}, "priority")
}

// ParseNetwork reads a network as a job file has it.
func ParseNetwork(typed string) (v1.StageSpec_Network, error) {
	return networks.read(&reader{}, &yaml.Node{Kind: yaml.ScalarNode, Value: typed}, "network")
}
