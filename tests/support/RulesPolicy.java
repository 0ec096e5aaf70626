import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses topics by the lines of policy.rules: "refuse KEY", "cap KEY NUMBER" or "replicas NUMBER". */
public class RulesPolicy implements CreateTopicPolicy {
    public void configure(Map<String, ?> settings) {}

    public void close() {}

    public void validate(RequestMetadata topic) {
        for (String rule : rules()) {
            String[] words = rule.split(" ");
            String value = topic.configs().get(words[1]);
            boolean broken = switch (words[0]) {
                case "refuse" -> value != null;
                case "cap" -> value != null && Long.parseLong(value) > Long.parseLong(words[2]);
                default -> !words[1].equals(String.valueOf(topic.replicationFactor()));
            };
            if (broken) {
                throw new PolicyViolationException("Against the rule: " + rule);
            }
        }
    }

    private static List<String> rules() {
        try {
            return Files.readAllLines(Path.of("policy.rules"));
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }
}
